"""The token cache: one memory-mapped Arrow file, or parquet partitions for a corpus larger than memory."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from common import ranks
from common.console import say
from common.data.encode import Tally
from common.data.rows import Partition, Row, Rows
from common.errors import UserError
from common.files import check_format, publish, read_json, stage, write_json

FORMAT_VERSION = 1
GROUP_TOKENS = 2**17
SCHEMA = pa.schema(
    {
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),
        "origin": pa.string(),
        "tokens": pa.int32(),
        "trained_tokens": pa.int32(),
    }
)


def _row(table: pa.Table | pa.RecordBatch, index: int) -> Row:
    ids, labels = (np.array(table[name][index].values) for name in ("input_ids", "labels"))
    return Row(ids, labels, table["origin"][index].as_py())


class ArrowPartition:
    """Reads rows from one memory-mapped Arrow file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.reader = pa.ipc.open_file(pa.memory_map(str(path)))
        # Kept beside the tokens, so that planning a run touches none of their pages.
        self._sizes = np.load(path.with_suffix(".sizes.npy"), mmap_mode="r")
        self.bounds = np.load(path.with_suffix(".groups.npy"))

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def row(self, index: int) -> Row:
        group = int(self.bounds.searchsorted(index, side="right")) - 1
        return _row(self.reader.get_batch(group), index - self.bounds[group])

    def few_rows(self, indices: np.ndarray) -> list[Row]:
        # Plain reads: each touch of the mapping would pull its neighbours in too.
        reader = pa.ipc.open_file(pa.OSFile(str(self.path)))
        return _from_groups(indices, self.bounds, reader.get_batch, lambda table, index, _: _row(table, index))

    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        return self._sizes[0], self._sizes[1]


def _from_groups(
    indices: np.ndarray, bounds: np.ndarray, read: Callable[[int], Any], decode: Callable[[Any, int, int], Row]
) -> list[Row]:
    rows = []
    for group, members in itertools.groupby(indices.tolist(), lambda i: int(bounds.searchsorted(i, side="right")) - 1):
        table = read(group)
        rows += [decode(table, index - bounds[group], index) for index in members]
    return rows


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read the partition at `path` into an error that names it."""
    try:
        yield
    except (OSError, KeyError, pa.ArrowException) as error:
        raise UserError(
            f"The partition {path} is missing or damaged ({str(error)[:120]}). Restore it, or delete its cache "
            "folder and give the raw data again."
        ) from None


_loaded: dict[Path, pa.Table] = {}


class ParquetPartition:
    """Reads rows from one parquet file, which stays in memory until another is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            footer = pq.read_metadata(path)
        self.bounds = np.cumsum([0, *(footer.row_group(group).num_rows for group in range(footer.num_row_groups))])

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def decode(self, table: pa.Table | pa.RecordBatch, index: int, number: int) -> Row:
        return _row(table, index)

    def open(self) -> pq.ParquetFile:
        return pq.ParquetFile(self.path, page_checksum_verification=True)

    def row(self, index: int) -> Row:
        if self.path not in _loaded:
            _loaded.clear()
            with reading(self.path):
                _loaded[self.path] = pa.Table.from_batches(self.open().iter_batches(256, use_threads=False))
        return self.decode(_loaded[self.path], index, index)

    def few_rows(self, indices: np.ndarray) -> list[Row]:
        with reading(self.path):
            read = functools.partial(self.open().read_row_group, use_threads=False)
            return _from_groups(indices, self.bounds, read, self.decode)

    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        with reading(self.path):
            table = self.open().read(["tokens", "trained_tokens"], use_threads=False)
        return table["tokens"].to_numpy(), table["trained_tokens"].to_numpy()


def cached_rows(
    folder: Path, identity: dict[str, str], rows: Iterable[Row], tally: Tally, partition_tokens: int | None = None
) -> tuple[Rows, Tally]:
    """Opens the cache in `folder`. If there is none, rank 0 first writes it from `rows`, which fill `tally`."""

    def build() -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):  # another run may want the same cache
            if folder.exists():
                say(f"Reusing the token cache {folder}")
                return
            staging = stage(folder)
            files = _write_parquet(staging, rows, partition_tokens) if partition_tokens else _write_arrow(staging, rows)
            summary = {**identity, **vars(tally), "stop_tokens": sorted(tally.stop_tokens)}
            sizes = {path.name: path.stat().st_size for path in staging.iterdir()}
            write_json(
                staging / "cache.json",
                {"format_version": FORMAT_VERSION, "partitions": files, "bytes": sizes, **summary},
            )
            publish(folder)
            say(f"Wrote the token cache {folder}")

    ranks.on_main(build)
    return open_cache(folder)


def open_cache(folder: Path) -> tuple[Rows, Tally]:
    """Returns a cache's rows, and the tally of what happened when it was built."""
    manifest = read_json(folder / "cache.json")
    check_format(manifest.get("format_version"), FORMAT_VERSION, folder)
    for name, size in manifest["bytes"].items():
        with reading(folder / name):
            if (found := (folder / name).stat().st_size) != size:
                raise OSError(f"{found:,} bytes instead of {size:,}")
    partitions: list[Partition] = [
        (ArrowPartition if name.endswith(".arrow") else ParquetPartition)(folder / name)
        for name in manifest["partitions"]
    ]
    tally = Tally(Counter(manifest["dropped"]), Counter(manifest["notes"]), manifest["examples"])
    return Rows(partitions), dataclasses.replace(tally, stop_tokens=set(manifest["stop_tokens"]))


def _groups(rows: Iterable[Row], tokens: int) -> Iterator[pa.RecordBatch]:
    def as_batch(group: list[Row]) -> pa.RecordBatch:
        columns = [(row.input_ids, row.labels, row.origin, len(row), row.trained_tokens) for row in group]
        return pa.record_batch(list(map(list, zip(*columns, strict=True))), schema=SCHEMA)

    group, size = [], 0
    for row in rows:
        group.append(row)
        size += len(row)
        if size >= tokens:
            yield as_batch(group)
            group, size = [], 0
    if group:
        yield as_batch(group)


def _write_arrow(folder: Path, rows: Iterable[Row]) -> list[str]:
    path = folder / "rows.arrow"
    sizes = [np.zeros((2, 0), dtype=np.int32)]
    with pa.ipc.new_file(str(path), SCHEMA) as writer:
        for group in _groups(rows, GROUP_TOKENS):
            writer.write_batch(group)
            sizes.append(np.stack([group["tokens"].to_numpy(), group["trained_tokens"].to_numpy()]))
    np.save(path.with_suffix(".sizes.npy"), np.concatenate(sizes, axis=1))
    np.save(path.with_suffix(".groups.npy"), np.cumsum([part.shape[1] for part in sizes]))
    return [path.name]


def _write_parquet(folder: Path, rows: Iterable[Row], partition_tokens: int) -> list[str]:
    names: list[str] = []
    groups = _groups(rows, min(GROUP_TOKENS, partition_tokens))
    for first in groups:
        names.append(f"part-{len(names):05d}.parquet")
        with pq.ParquetWriter(folder / names[-1], SCHEMA, compression="zstd", write_page_checksum=True) as writer:
            for group in itertools.chain(
                [first], itertools.islice(groups, max(partition_tokens // GROUP_TOKENS - 1, 0))
            ):
                writer.write_batch(group)
    return names
