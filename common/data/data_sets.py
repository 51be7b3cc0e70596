"""One split of a data set on the hub, or of one that `datasets` has saved."""

import itertools
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np

from common.console import say
from common.data.file_formats import without_nulls
from common.errors import UserError
from common.files import digest, write_file
from common.flags import Flags

HELD_OUT_SPLITS = ("validation", "test")
SLICE = re.compile(r"([^\[\]]+)\[(\d*)(%?):(\d*)(%?)\]")
FILE_SUFFIX = re.compile(r"\.(jsonl?|[ct]sv|txt|parquet|xlsx|gz|bz2|xz|zst)$")
SHUFFLED_SAMPLES = 4  # --max_samples draws from this many times its rows


def asked_split(flags: Flags, held_out: bool) -> str | None:
    """Returns the split that a flag names, with any slice."""
    return flags.eval_split if held_out else flags.data_split


def choose_split(splits: Collection[str], name: str, held_out: bool, flags: Flags) -> str:
    """Returns the split to read, without any slice."""
    flag = "eval_split" if held_out else "data_split"
    asked = (asked_split(flags, held_out) or "").partition("[")[0]
    wanted = [asked] if asked else HELD_OUT_SPLITS if held_out else ["train"]
    split = next((split for split in wanted if split in splits), None)
    if len(splits) == 1 and not asked:  # whatever its name, unless that says to hold it out
        (only,) = splits
        split = only if held_out or flags.found.record or not only.startswith(HELD_OUT_SPLITS) else None
    if split is None:
        raise UserError(f"{name} has the splits {list(splits)}, none of them {' or '.join(wanted)}. Give --{flag} one.")
    say(f"{name}: using the split '{split}' of {list(splits)}")
    return split


def bounds_of(asked: str | None, count: int | None) -> slice | None:
    """Returns the rows that a split such as train[100:200] or train[:5%] names, of `count` in all."""
    if "[" not in (asked or ""):
        return None
    match = SLICE.fullmatch(asked or "")
    if not match or (count is None and "%" in match[0]):
        raise UserError(f"Cannot take the split {asked} of this data set. Write it with rows, as in train[:5000].")
    start, stop = (
        (round(int(number) * (count or 0) / 100) if percent else int(number)) if number else None
        for number, percent in (match.group(2, 3), match.group(4, 5))
    )
    return slice(start, stop)


def saved_split(path: Path, held_out: bool, flags: Flags) -> tuple[Any, slice | None]:
    """Returns a split of a folder of `save_to_disk`, and the slice of it that is asked for."""
    import datasets

    loaded = datasets.load_from_disk(str(path))
    rows = loaded[choose_split(loaded, str(path), held_out, flags)] if isinstance(loaded, dict) else loaded
    return rows, bounds_of(asked_split(flags, held_out), len(rows))


def hub_name(name: str) -> re.Match[str] | None:
    """Matches OWNER/NAME[:SUBSET], unless the name is more likely a path."""
    is_path = Path(name).expanduser().parent.exists() or FILE_SUFFIX.search(name)
    return None if is_path else re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?", name)


def look_up_commit(repo: str, flags: Flags) -> str | None:
    """Returns the commit of a hub data set at --data_revision. Offline, `datasets` takes the newest that it has."""
    is_other_data = flags.data and repo != flags.data.partition(":")[0]  # an --eval_data from another repository
    revision = None if is_other_data else flags.data_revision
    if huggingface_hub.is_offline_mode():
        return revision
    return str(huggingface_hub.dataset_info(repo, revision=revision).sha)


def hub_split(repo: str, subset: str | None, held_out: bool, flags: Flags) -> Any:
    """Returns a split of a hub data set. Of a slice, or with --max_samples, it streams only the rows that it needs, and
    returns the file that holds them."""
    import datasets

    commit = flags.found.data_commits.get(repo) or look_up_commit(repo, flags)
    asked = asked_split(flags, held_out)
    samples = None if held_out or flags.found.record.get("samples_all_hub_rows") else flags.max_samples
    key = digest([repo, subset, commit, asked, held_out, samples, samples and flags.seed])
    path = flags.cache / "streamed" / f"{repo.partition('/')[2]}-{key}.jsonl"
    if path.exists() and commit:
        return path
    if huggingface_hub.is_offline_mode() or not (samples or asked):
        loaded = datasets.load_dataset(repo, subset, revision=commit)
        split = choose_split(loaded, repo, held_out, flags)
        return datasets.load_dataset(repo, subset, revision=commit, split=asked) if asked else loaded[split]

    streams = datasets.load_dataset(repo, subset, revision=commit, streaming=True)
    split = choose_split(streams, repo, held_out, flags)
    stream = streams[split]
    known = (stream.info.splits or {}).get(split)
    rows: Iterable[Any]
    if bounds := bounds_of(asked, known.num_examples or None if known else None):
        rows = itertools.islice(stream, bounds.start, bounds.stop)
    elif samples:
        say(f"{repo}: --max_samples draws from only {SHUFFLED_SAMPLES * samples:,} rows, of shards chosen by --seed.")
        order = np.random.default_rng(flags.seed).permutation(stream.num_shards).tolist()
        shards = (stream.shard(stream.num_shards, index) for index in order)
        rows = itertools.islice(itertools.chain.from_iterable(shards), SHUFFLED_SAMPLES * samples)
    else:
        return datasets.load_dataset(repo, subset, revision=commit, split=split)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, "".join(json.dumps(without_nulls(row), default=str) + "\n" for row in rows).encode())
    return path
