"""What `--data` names: files, a folder, a glob, or a hub data set; and which of a folder's files are read."""

import glob
import itertools
import mimetypes
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from common.checks import Finding
from common.console import say, warn
from common.data.columns import Layout
from common.data.data_sets import (
    HELD_OUT_SPLITS,
    asked_split,
    bounds_of,
    choose_split,
    hub_name,
    hub_split,
    saved_split,
)
from common.data.file_formats import COMPRESSED, format_of, read_file, without_nulls
from common.data.opening import Record, Warn
from common.data.splits import has_held_out_word, splits_of
from common.errors import UserError
from common.files import file_digest
from common.flags import Flags

NOT_DATA = re.compile(
    r"(readme|licen[sc]es?|copying|changelog)([._-].*)?|(notice|authors|contributing)(\.md)?|requirements.*\.txt"
    r"|(dataset_infos?|dataset_dict|config|state|.*metadata)\.json|thumbs\.db|desktop\.ini|(md5|sha\d*|check)sums?.*"
    r"|~\$.*|_success|.*(~|\.(bak|backup|old|orig|tmp|lock|crdownload|part|log))",
    re.IGNORECASE,
)
SECRETS = re.compile(
    r".*\.(pem|key|p8|p12|pfx|jks|keystore|ppk|kdbx|gpg|ovpn|env|tfvars|tfstate)|\.env.*|\.(netrc|npmrc|pypirc|pgpass)"
    r"|id_(rsa|dsa|ecdsa|ed25519).*|(client_secret|service[_-]?account).*\.json|(kaggle|token)\.json"
    r"|(credentials?|secrets?|passwords?|api[_-]?keys?)(\.(json|txt|csv|ya?ml|toml|ini|py))?",
    re.IGNORECASE,
)
# openai_key.txt, but also trade_secrets.csv
MAYBE_SECRETS = re.compile(
    r"(.*[._-])?(credentials?|secrets?|passwords?|(api|access)?keys?|token)(\.(json|txt|csv|ya?ml|toml|ini))?",
    re.IGNORECASE,
)
ROW_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")  # no README or licence has these
SCRIPTS = (".sh", ".bat", ".ps1", ".ipynb", ".yaml", ".yml", ".toml")


@dataclass
class Source:
    """The files or the data set that one --data or --eval_data names."""

    name: str
    files: list[Path]
    dataset: Any = None  # a `datasets.Dataset`
    left_out: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))  # by reason
    splits: dict[Path, str | None] = field(default_factory=dict)  # of every data file of a folder or glob
    is_local: bool = True  # else it is one split of a data set already
    part: str = ""  # the slice of its files that is read, if not all is
    bounds: slice | None = None  # of the records, unless `dataset` is sliced already
    guessed: list[Path] = field(default_factory=list)  # files that are left out, but may be data

    def _paths(self) -> list[Path]:
        return self.files or [Path(entry["filename"]) for entry in self.dataset.cache_files]

    def fingerprint(self) -> list[str]:
        """Returns digests of the content, so data can be moved but not edited unnoticed."""
        digests = [file_digest(path) for path in self._paths()]
        return [*digests, self.part] if self.part else digests

    def times(self) -> list[int]:
        return [path.stat().st_mtime_ns for path in self._paths()]

    def records(self, layout: Layout, note: Warn = warn) -> Iterator[Record]:
        bounds = self.bounds or slice(None)
        return itertools.islice(self._all_records(layout, note), bounds.start, bounds.stop)

    def _all_records(self, layout: Layout, note: Warn) -> Iterator[Record]:
        for path in self.files:
            yield from read_file(path, layout, note)
        for number, row in enumerate(self.dataset or [], start=1):
            yield Record(f"{self.name}, row {number}", without_nulls(row))

    def leave_out(self, paths: list[Path], reason: str) -> None:
        gone = set(paths)
        self.left_out[reason] += [path for path in self.files if path in gone]
        self.files = [path for path in self.files if path not in gone]

    def findings(self) -> list[Finding]:
        """Returns the check that fails if files are left out by a guess."""
        guessed = [path for path in self.guessed if path not in self.files]
        if not guessed:
            return []
        pattern = shlex.quote(
            str(Path(self.name if Path(self.name).is_dir() else ".") / "**" / f"*{guessed[0].suffix}")
        )
        message = (
            f"{self.name}: {len(guessed):,} files that may be data would be left out, judging only by their names "
            f"(first: {guessed[0]}). Name the files to train on with a glob, such as --data {pattern}, "
            "or one by one with --mix. A file whose name suggests a key is read only if it is named itself."
        )
        return [Finding("guessed_files", message)]

    def every_file(self) -> dict[str, Path]:
        """Returns the files of a folder or a glob, read or not, by their names inside it."""
        if not self.splits:
            return {}
        paths = sorted({*self.files, *itertools.chain(*self.left_out.values())})
        return {name_inside(path, self.name): path for path in paths}

    def choice(self) -> dict[str, bool]:
        """Returns whether each of `every_file` is read."""
        read = set(self.files)
        return {name: path in read for name, path in self.every_file().items()}

    def keep_choice(self, stored: dict[str, Any]) -> None:
        """Reads the files that a stored run has read. A file that has come since is treated as in a new run."""
        paths, choice = self.every_file(), self.choice()
        if all(choice[name] == bool(stored[name]) for name in choice.keys() & stored.keys()):
            return
        self.files = [path for name, path in paths.items() if stored.get(name, choice[name])]
        self.left_out = defaultdict(list, {"not read by this run": sorted(set(paths.values()) - set(self.files))})

    def show(self) -> None:
        """Lists which of a folder's or a glob's files are read, and which are not."""
        if not self.splits:
            return
        for title, paths in {"reading": self.files, **self.left_out}.items():
            names = [name_inside(path, self.name) for path in paths]
            more = f" and {len(names) - 40:,} more" if len(names) > 40 else ""
            if names:
                say(f"{self.name}: {title}: {', '.join(names[:40])}{more}")
        unsure = [path for path in self.files if not self.splits[path] and has_held_out_word(_stem(path, self.name))]
        if unsure:
            say(f"{self.name}: names such as {unsure[0].name} are not taken for held-out splits.")


def _inside(path: Path, name: str) -> PurePath:
    """Returns a path below the folder that `name` is, or that its pattern begins with."""
    root = Path(name).expanduser()
    while not root.is_dir():
        root = root.parent
    return PurePath(os.path.relpath(path, root))


def name_inside(path: Path, name: str) -> str:
    return str(_inside(path, name))


def _stem(path: Path, name: str) -> PurePath:
    return _inside(path.with_name(COMPRESSED.sub("", path.name)), name).with_suffix("")


def find_source(name: str, held_out: bool = False, flags: Flags | None = None) -> Source:
    """Resolves a file, folder, glob or hub id to its training split, or to its `held_out` one."""
    source = find_all_splits(name, held_out, flags)
    if flags and asked_split(flags, held_out) and source.is_local:
        return _named_split(source, held_out, flags)
    splits = set(source.splits.values())
    if held_out and (wanted := next((split for split in HELD_OUT_SPLITS if split in splits), None)):
        source.leave_out([path for path, split in source.splits.items() if split != wanted], f"not the {wanted} split")
    elif not held_out and splits - set(HELD_OUT_SPLITS):
        paths = [path for path, split in source.splits.items() if split in HELD_OUT_SPLITS]
        source.leave_out(paths, "held out, so not trained on (see --eval_data)")
    elif not held_out and splits and not has_held_out_word(PurePath(Path(name).name if glob.has_magic(name) else "")):
        raise UserError(f"{name} holds only held-out splits. To train on one, name its file: {source.files[0]}")
    return source


def _named_split(source: Source, held_out: bool, flags: Flags) -> Source:
    """Keeps the files that are named after the split of a flag, or lie in its folder. A single file is `train`."""
    asked = asked_split(flags, held_out) or ""
    source.guessed = []  # the flag has decided
    source.bounds = bounds_of(asked, None)
    source.part = asked.partition("[")[2]
    if not source.splits:
        choose_split(["train"], source.name, held_out, flags)
        return source
    names = {
        path: [re.sub(r"-\d+(-of-.*)?$", "", part) for part in _stem(path, source.name).parts] for path in source.files
    }
    split = choose_split(sorted({part for parts in names.values() for part in parts}), source.name, held_out, flags)
    source.leave_out([path for path, parts in names.items() if split not in parts], f"not the {split} split")
    return source


def find_all_splits(name: str, held_out: bool = False, flags: Flags | None = None) -> Source:
    """As `find_source`, but with the files of every split."""
    path, flags = Path(name).expanduser(), flags or Flags()
    if path.is_file():
        return Source(name, [path])
    if (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow"))):
        rows, bounds = saved_split(path, held_out, flags)
        return _of_data_set(name, rows.select(range(len(rows))[bounds]) if bounds else rows, held_out, flags)
    if path.is_dir():
        return _data_among(name, visible_files(path), flags, held_out)
    if matches := sorted(Path(match) for match in glob.glob(str(path), recursive=True) if Path(match).is_file()):
        return _data_among(name, matches, flags, held_out)
    missing = f"No data at {name}: no such file or folder, and no file matches it."
    hub = hub_name(name)
    if not hub:
        raise UserError(f"{missing} Check the path given to --data or --eval_data.")
    try:
        found = hub_split(hub[1], hub[2], held_out, flags)
    except UserError:
        raise
    except Exception as error:  # the hub client has no common base for network, access and format errors
        reason = str(error).splitlines()[0]
        raise UserError(f"{missing} As a hub data set (OWNER/NAME[:SUBSET]) it fails too: {reason}") from None
    return (
        Source(name, [found], is_local=False) if isinstance(found, Path) else _of_data_set(name, found, held_out, flags)
    )


def _of_data_set(name: str, rows: Any, held_out: bool, flags: Flags) -> Source:
    asked = asked_split(flags, held_out) or ""
    return Source(name, [], rows, is_local=False, part=asked.partition("[")[2])


def visible_files(folder: Path) -> list[Path]:
    """Returns the files under a folder, without hidden ones."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]


def outputs_among(files: list[Path]) -> list[Path]:
    """Returns the files that belong to a run folder or a cache of ours."""
    roots = {path.parent for path in files if path.name in ("run.json", "preview.jsonl")}
    caches = {path.parents[2] for path in files if path.match("tokens/*/cache.json")}
    roots |= {cache / part for cache in caches for part in ("tokens", "quantized", "regenerated", "features")}
    return [path for path in files if not roots.isdisjoint(path.parents)]


def _holds_secrets(path: Path) -> bool:
    if SECRETS.fullmatch(path.name):
        return True
    with path.open("rb") as file:
        return bool(re.search(rb"-----BEGIN [A-Z ]*PRIVATE KEY", file.read(64)))


def _is_text(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\0" not in file.read(1024) and not (mimetypes.guess_type(path)[0] or "").startswith("image")


def _data_among(name: str, files: list[Path], flags: Flags, held_out: bool) -> Source:
    """Chooses the data among the files of a folder or a glob. Where a name leaves a doubt, a glob's file is read, and
    a folder's is left out and noted as `guessed`."""
    source, root = Source(name, files), Path(name).expanduser()
    if (root / "run.json").exists():
        raise UserError(f"{name} is a run folder. Give --output_dir a folder of its own, or name the data's files.")
    keeps_guesses = flags.found.record.get("guesses_files", False)
    reads_doubtful = not (root.is_dir() or keeps_guesses)
    source.leave_out(outputs_among([path for path in files if path.parent != root]), "a run or a cache, not data")
    if not keeps_guesses:
        source.leave_out(list(filter(_holds_secrets, source.files)), "keys or credentials, so never read")
        source.guessed += [path for path in source.files if MAYBE_SECRETS.fullmatch(path.name)]
        source.leave_out(source.guessed, "perhaps keys or credentials, so not read")

    scratch = {"_temporary", "_delta_log", "__pycache__", "_metadata"}
    source.leave_out([path for path in files if scratch & set(_inside(path, name).parts)], "not data")
    strays = [path for path in source.files if NOT_DATA.fullmatch(path.name)]
    doubtful = [path for path in strays if path.suffix in ROW_SUFFIXES and not path.name.startswith("~$")]
    source.leave_out([path for path in strays if not (reads_doubtful and path in doubtful)], "not data")

    # Files of other suffixes, such as Markdown or source code, are data only where there is nothing else.
    others = [path for path in source.files if not format_of(path)]
    if len(others) < len(source.files):
        source.leave_out(others, "not data")
        pages = [path for path in others if path.suffix not in SCRIPTS and _is_text(path)]
        if len(pages) > len(source.files) or all(format_of(path) == "text" for path in source.files):
            source.guessed += pages
    elif root.is_dir():
        source.leave_out([path for path in others if path.suffix in SCRIPTS], "not data")
    if not source.files:
        raise UserError(f"{name} holds no data files. Point --data at a file, or at a folder of them.")

    stems = [_stem(path, name) for path in source.files]
    likely = splits_of(stems, [format_of(path) in ("text", None) for path in source.files])
    certain = splits_of(stems, [True] * len(stems))
    may_be_topics = "train" not in likely  # as web_dev.jsonl is; beside a train split, such a name is a split
    trains_topics = reads_doubtful and may_be_topics and not held_out
    source.splits = dict(zip(source.files, certain if trains_topics else likely, strict=True))
    if not reads_doubtful:
        source.guessed += doubtful
    if may_be_topics:
        source.guessed += [x for x, split in zip(source.files, certain, strict=True) if split != source.splits[x]]
    return source
