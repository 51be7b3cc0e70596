"""What `--data` names: files, a folder, a glob, or a hub data set."""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.console import say
from common.data.columns import Layout
from common.data.file_formats import Record, read_file, without_nulls
from common.errors import UserError
from common.files import file_digest

NOT_DATA = re.compile(r"(readme|license|licence)(\..*)?|dataset_infos?\.json|thumbs\.db|desktop\.ini", re.IGNORECASE)
HELD_OUT_SPLITS = ("validation", "test")


@dataclass
class Source:
    """The files or the data set that one --data or --eval_data names."""

    name: str
    files: list[Path]
    dataset: Any = None  # a `datasets.Dataset`

    def fingerprint(self) -> list[str]:
        """Returns digests of the content, so data can be moved but not edited unnoticed."""
        files = self.files or [Path(entry["filename"]) for entry in self.dataset.cache_files]
        return [file_digest(path) for path in files]

    def records(self, layout: Layout) -> Iterator[Record]:
        for path in self.files:
            yield from read_file(path, layout)
        for number, row in enumerate(self.dataset or [], start=1):
            yield Record(f"{self.name}, row {number}", without_nulls(row))


def find_source(name: str, held_out: bool = False) -> Source:
    """Resolves a file, folder, glob or hub id. `held_out` chooses among a data set's splits."""
    path = Path(name).expanduser()
    if path.is_file():
        return Source(name, [path])
    if (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow"))):
        import datasets

        return Source(name, [], _one_split(datasets.load_from_disk(str(path)), name, held_out))
    if path.is_dir():
        return Source(name, data_files(path))
    if matches := sorted(Path(match) for match in glob.glob(str(path), recursive=True) if Path(match).is_file()):
        return Source(name, matches)
    missing = f"No data at {name}: no such file or folder, and no file matches it."
    hub = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?", name)
    if not hub or path.parent.exists() or re.search(r"\.(jsonl?|[ct]sv|txt|parquet|gz)$", name):
        raise UserError(f"{missing} Check the path given to --data or --eval_data.")
    import datasets

    try:
        splits = datasets.load_dataset(hub[1], hub[2])
    except Exception as error:  # the hub client has no common base for network, access and format errors
        reason = str(error).splitlines()[0]
        raise UserError(f"{missing} As a hub data set (OWNER/NAME[:SUBSET]) it fails too: {reason}") from None
    return Source(name, [], _one_split(splits, name, held_out))


def data_files(folder: Path) -> list[Path]:
    """Returns the files under a folder that may hold data."""
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    if ignored := [path.name for path in visible if NOT_DATA.fullmatch(path.name)]:
        say(f"{folder}: not read as data: {', '.join(ignored)}")
    files = [path for path in visible if not NOT_DATA.fullmatch(path.name)]
    if not files:
        raise UserError(f"{folder} holds no data files. Point --data at a file, or at a folder of them.")
    return files


def _one_split(loaded: Any, name: str, held_out: bool) -> Any:
    if not isinstance(loaded, dict):
        return loaded
    wanted = HELD_OUT_SPLITS if held_out else ("train",)
    split = next(iter(loaded)) if len(loaded) == 1 else next((split for split in wanted if split in loaded), None)
    if split is None:
        raise UserError(f"{name} has the splits {list(loaded)}, none of them {wanted}. Save one split and name that.")
    say(f"{name}: using the split '{split}' of {list(loaded)}")
    return loaded[split]
