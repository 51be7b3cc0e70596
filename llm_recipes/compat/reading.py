"""What the runs of earlier releases need in order to go on: their token caches, and the first one's choice of files."""

import contextlib
import glob
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.console import warn
from common.data.cache import damage_of, open_whole_cache
from common.data.rows import Row, Rows
from common.data.sources import Source, find_all_splits, find_source, outputs_among, visible_files
from common.data.tally import Tally
from common.data.tokenise import TokenCaches, reading_mark
from common.errors import UserError
from common.files import read_json, write_json
from common.flags import READING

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


def warn_of_first_choice(source: Source, held_out: bool) -> None:
    """Warns if a run that the first release began reads files that a new run would not."""
    try:
        today = set(find_source(source.name, held_out).files) if source.files else set()
    except UserError:
        today = set()
    if names := [path.name for path in source.files if path not in today]:
        warn(f"today's reading of {source.name} differs: it leaves out {', '.join(names)}. This run keeps its files.")


def source_of(name: str, held_out: bool) -> Source:
    source = first_source(name, held_out)
    warn_of_first_choice(source, held_out)
    return source


def _corpus_of(source: Source, path: Path, folders: tuple[str, ...]) -> tuple[str, str | None]:
    split = first_split(path)
    return "/".join(folders) or ("" if split else path.name.split(".")[0]), split


# How the first release found the files of corpora, and each file's corpus and split.
CORPORA = (lambda name, flags, held_out: first_source(name, held_out), _corpus_of)


def older_cache(
    caches: TokenCaches, source: Source, state: Any, key: str, reading: str
) -> tuple[Path, Tally | None] | None:
    """Returns an earlier release's cache of the source: a stored run's own, or any with the rows of today's reading."""
    own = caches.flags.found.reading
    for version in [own] if own < READING else reversed(range(1, READING)):
        ending = key if version == 1 else f"{key}-{reading_mark(source, version)}"
        # The second release went on using a cache of the first that had the same rows.
        found = [*sorted(caches.flags.cache.glob(f"tokens/*-{ending}")), *_adopted(caches, source, key, version)]
        for old in (path for path in found if not damage_of(path)):
            verdict = _compare(caches, old, source, state, reading)
            if verdict["difference"] is None:
                return old, Tally.from_json(verdict["tally"])
            if own < READING:
                warn(
                    f"today's reading of {source.name} differs from this run's token cache: {verdict['difference']}. "
                    "The run goes on from its cache; a run in another --output_dir gets today's rows."
                )
                return old, None
    return None


def _adopted(caches: TokenCaches, source: Source, key: str, version: int) -> list[Path]:
    verdicts = sorted(caches.flags.cache.glob(f"tokens/*-{key}/compared-{reading_mark(source, version)}.json"))
    return [path.parent for path in verdicts if read_json(path)["difference"] is None]


def _compare(caches: TokenCaches, old: Path, source: Source, state: Any, reading: str) -> dict[str, Any]:
    """Compares a cache with today's reading, once."""
    path = old / f"compared-{reading}.json"
    if path.exists():
        return read_json(path)
    found = difference(open_whole_cache(old)[0], caches.read(source, state, None))
    verdict = {"difference": found, "tally": caches.encoder.tally.as_json()}
    with contextlib.suppress(OSError):  # a read-only cache is compared at each start
        write_json(path, verdict)
    return verdict
