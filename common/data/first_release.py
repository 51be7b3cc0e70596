"""What a run that the first release began needs in order to go on: that release's choice of files, and its caches."""

import glob
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from common.data.rows import Row, Rows
from common.data.sources import Source, find_all_splits, outputs_among, visible_files
from common.errors import UserError

NOT_DATA = re.compile(r"(readme|license|licence)(\..*)?|dataset_infos?\.json|thumbs\.db|desktop\.ini", re.IGNORECASE)


def data_files(folder: Path) -> list[Path]:
    """Returns the files that the first release read in a folder, before the run was written into it."""
    files = [path for path in visible_files(folder) if not NOT_DATA.fullmatch(path.name)]
    return sorted(set(files) - set(outputs_among([path for path in files if path.parent != folder])))


def first_source(name: str, held_out: bool) -> Source:
    """Returns what the first release read: every file of a folder or a glob, whatever its name."""
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "dataset_dict.json").exists() and not any(path.glob("data-*.arrow")):
        return Source(name, data_files(path))
    matches = [] if path.exists() else sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))
    return Source(name, matches) if matches else find_all_splits(name, held_out)


def first_split(path: Path) -> str | None:
    """Returns the split that the first release saw in the name of a corpus's file."""
    word = re.match(r"(train|full|test|dev|valid|validation|val)(?![a-z])", path.name.lower())
    return word and ("train" if word[1] in ("train", "full") else "test")


def difference(stored: Rows, today: Iterator[Row]) -> str | None:
    """Says where today's reading first differs from a stored cache, if it does."""
    try:
        for old, new in itertools.zip_longest(stored, today):
            if old is None or new is None:
                return f"it has {'more' if old is None else 'fewer'} rows"
            if not (np.array_equal(old.input_ids, new.input_ids) and np.array_equal(old.labels, new.labels)):
                return f"first at {old.origin}"
    except UserError as error:
        return f"it stops ({error})"
    return None
