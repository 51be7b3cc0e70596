"""The token cache: one memory-mapped Arrow file, or parquet partitions for a corpus larger than memory."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from common import ranks
from common.console import say, warn
from common.data.rows import Row, Rows, row_hash
from common.data.stats import DataStats
from common.errors import UserError
from common.files import check_format, digest, discard, file_digest, publish, read_json, stage, write_json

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


def _row(table: pa.Table | pa.RecordBatch, index: int, moved: dict[str, str]) -> Row:
    """Reads a row. `moved` gives the present path of each file that had another when the cache was written."""
    ids, labels = (np.array(table[name][index].values) for name in ("input_ids", "labels"))
    columns = json.loads(table["columns"][index].as_py()) if table.num_columns > len(SCHEMA) else None
    origin = table["origin"][index].as_py()
    if moved:
        path = re.split(", (?:line|row|sheet) ", origin)[0]
        origin = moved.get(path, path) + origin.removeprefix(path)
    return Row(ids, labels, origin, columns)


class ArrowPartition:
    """Reads rows from one memory-mapped Arrow file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.moved: dict[str, str] = {}
        with pa.memory_map(str(path)) as file:  # the buffer outlives it, so many corpora need no open files
            self.reader = pa.ipc.open_file(file.read_buffer())
        self.bounds = np.load(path.with_suffix(".groups.npy"))

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def row(self, index: int) -> Row:
        group = int(self.bounds.searchsorted(index, side="right")) - 1
        return _row(self.reader.get_batch(group), index - self.bounds[group], self.moved)

    def few_rows(self, indices: np.ndarray) -> list[Row]:
        # Plain reads: each touch of the mapping would pull its neighbours in too.
        reader = pa.ipc.open_file(pa.OSFile(str(self.path)))
        return _from_groups(
            indices, self.bounds, reader.get_batch, lambda table, index, _: _row(table, index, self.moved)
        )

    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        # Kept beside the tokens, so that planning a run touches none of their pages.
        lengths, trained = np.load(self.path.with_suffix(".sizes.npy"))
        return lengths, trained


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


class ParquetPartition:
    """Reads rows from one parquet file, which stays in memory until another that shares `loaded` is read."""

    def __init__(self, path: Path, loaded: dict[Path, pa.Table]) -> None:
        self.path = path
        self.loaded = loaded
        self.moved: dict[str, str] = {}
        with reading(path):
            footer = pq.read_metadata(path)
        self.bounds = np.cumsum([0, *(footer.row_group(group).num_rows for group in range(footer.num_row_groups))])

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def decode(self, table: pa.Table | pa.RecordBatch, index: int, number: int) -> Row:
        return _row(table, index, self.moved)

    def open(self) -> pq.ParquetFile:
        return pq.ParquetFile(self.path, page_checksum_verification=True)

    def row(self, index: int) -> Row:
        if self.path not in self.loaded:
            self.loaded.clear()
            with reading(self.path):
                self.loaded[self.path] = pa.Table.from_batches(self.open().iter_batches(256, use_threads=False))
        return self.decode(self.loaded[self.path], index, index)

    def few_rows(self, indices: np.ndarray) -> list[Row]:
        with reading(self.path):
            read = functools.partial(self.open().read_row_group, use_threads=False)
            return _from_groups(indices, self.bounds, read, self.decode)

    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        with reading(self.path):
            table = self.open().read(["tokens", "trained_tokens"], use_threads=False)
        return table["tokens"].to_numpy(), table["trained_tokens"].to_numpy()


def damage_of(folder: Path) -> str | None:
    """Says what is wrong with a cache, if anything is."""
    try:
        manifest = json.loads((folder / "cache.json").read_bytes())
        check_format(manifest["format_version"], FORMAT_VERSION, folder)
        for name, size in manifest["bytes"].items():
            if (found := (folder / name).stat().st_size) != size:
                return f"{name} has {found:,} bytes instead of {size:,}"
            if "checksums" in manifest and file_digest(folder / name) != manifest["checksums"][name]:
                return f"{name} fails its checksum"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, KeyError, TypeError):
        return "cache.json is damaged"
    return None


def cached_rows(
    folder: Path, identity: dict[str, Any], rows: Iterable[Row], stats: DataStats, partition_tokens: int | None = None
) -> tuple[Rows, DataStats]:
    """Opens the cache in `folder`. If it is not complete, rank 0 first writes it from `rows`, which fill `stats`."""

    def build() -> None:
        if damage_of(folder):  # else it needs no lock, and so may be read-only
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_name(f".{folder.name}.lock")):  # another run may want the same cache
                if damage := damage_of(folder):
                    return write(damage)
        say(f"Reusing the token cache {folder}")

    def write(damage: str) -> None:
        if folder.exists():
            warn(f"the token cache {folder} is built again, since {damage}.")
            discard(folder)
        staging = stage(folder)
        chats = _Chats(rows)
        files = _write_parquet(staging, chats, partition_tokens) if partition_tokens else _write_arrow(staging, chats)
        manifest = {"format_version": FORMAT_VERSION, "partitions": files, **identity, **stats.as_json()}
        manifest["bytes"] = {path.name: path.stat().st_size for path in staging.iterdir()}
        manifest["checksums"] = {path.name: file_digest(path) for path in staging.iterdir()}
        write_json(staging / "cache.json", manifest)
        publish(folder)
        say(f"Wrote the token cache {folder}")

    ranks.on_main(build)
    return open_complete_cache(folder, identity.get("files", []))


def open_cache(folder: Path) -> tuple[Rows, DataStats]:
    """Returns a cache's rows, and the stats of what happened when it was built. Call it on every rank."""
    if damage := ranks.on_main(lambda: damage_of(folder)):
        raise UserError(f"The token cache {folder} is damaged: {damage}. Restore it, or give the raw data again.")
    return open_complete_cache(folder)


def open_complete_cache(folder: Path, files: Sequence[str] = ()) -> tuple[Rows, DataStats]:
    """As `open_cache`, for a cache in which `damage_of` has found nothing. `files` are the source's paths now."""
    manifest = read_json(folder / "cache.json")
    loaded: dict[Path, pa.Table] = {}
    partitions: list[ArrowPartition | ParquetPartition] = [
        ArrowPartition(folder / name) if name.endswith(".arrow") else ParquetPartition(folder / name, loaded)
        for name in manifest["partitions"]
    ]
    moved = {was: now for was, now in zip(manifest.get("files", ()), files, strict=False) if was != now}
    for partition in partitions:
        partition.moved = moved
    return Rows(partitions), DataStats.from_json(manifest)


def tokens_digest(folder: Path) -> str | None:
    """Returns a digest of a cache's rows, if it has their hashes."""
    checksums = read_json(folder / "cache.json").get("checksums", {})
    hashes = {name: checksum for name, checksum in checksums.items() if name.endswith(".hashes.npy")}
    return digest(hashes) if hashes else None


class _Chats:
    """Passes rows on, and notes for each whether it is of the same chat as the row before."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = rows
        self.continues = bytearray()

    def __iter__(self) -> Iterator[Row]:
        origin = None
        for row in self.rows:
            self.continues.append(bool(row.origin == origin and row.has_prompt))
            origin = row.origin
            yield row

    def save(self, partition: Path, count: int) -> None:
        """Writes the notes of the next `count` rows beside their partition."""
        np.save(partition.with_suffix(".chats.npy"), np.array(self.continues[:count], dtype=bool))
        del self.continues[:count]


def _groups(rows: Iterable[Row], tokens: int) -> Iterator[pa.RecordBatch]:
    def as_batch(group: list[Row]) -> pa.RecordBatch:
        edges = np.cumsum([0, *map(len, group)], dtype=np.int32)
        ids, labels = np.concatenate([row.input_ids for row in group]), np.concatenate([row.labels for row in group])
        trained = np.diff(np.concatenate([[0], np.cumsum(labels >= 0)])[edges])
        lists = [pa.ListArray.from_arrays(edges, values.astype(np.int32, copy=False)) for values in (ids, labels)]
        batch = pa.record_batch([*lists, [row.origin for row in group], np.diff(edges), trained], schema=SCHEMA)
        if group[0].columns:
            return batch.append_column("columns", pa.array([json.dumps(row.columns) for row in group]))
        return batch

    group, size = [], 0
    for row in rows:
        group.append(row)
        size += len(row)
        if size >= tokens:
            yield as_batch(group)
            group, size = [], 0
    if group:
        yield as_batch(group)


def _hashes(group: pa.RecordBatch) -> np.ndarray:
    ids, edges = group["input_ids"].values.to_numpy(), group["input_ids"].offsets.to_pylist()
    return np.array([row_hash(ids[start:stop]) for start, stop in itertools.pairwise(edges)], dtype=np.uint64)


def _write_arrow(folder: Path, rows: _Chats) -> list[str]:
    path = folder / "rows.arrow"
    sizes, hashes = [np.zeros((2, 0), dtype=np.int32)], [np.zeros(0, dtype=np.uint64)]
    groups = _groups(rows, GROUP_TOKENS)
    first = list(itertools.islice(groups, 1))
    with pa.ipc.new_file(str(path), first[0].schema if first else SCHEMA) as writer:
        for group in itertools.chain(first, groups):
            writer.write_batch(group)
            sizes.append(np.stack([group["tokens"].to_numpy(), group["trained_tokens"].to_numpy()]))
            hashes.append(_hashes(group))
    np.save(path.with_suffix(".hashes.npy"), np.concatenate(hashes))
    rows.save(path, sum(map(len, hashes)))
    np.save(path.with_suffix(".sizes.npy"), np.concatenate(sizes, axis=1))
    np.save(path.with_suffix(".groups.npy"), np.cumsum([part.shape[1] for part in sizes]))
    return [path.name]


def _write_parquet(folder: Path, rows: _Chats, partition_tokens: int) -> list[str]:
    names: list[str] = []
    groups = _groups(rows, min(GROUP_TOKENS, partition_tokens))
    for first in groups:
        names.append(f"part-{len(names):05d}.parquet")
        hashes = []
        with pq.ParquetWriter(folder / names[-1], first.schema, compression="zstd", write_page_checksum=True) as writer:
            for group in itertools.chain(
                [first], itertools.islice(groups, max(partition_tokens // GROUP_TOKENS - 1, 0))
            ):
                writer.write_batch(group)
                hashes.append(_hashes(group))
        np.save((folder / names[-1]).with_suffix(".hashes.npy"), np.concatenate(hashes))
        rows.save(folder / names[-1], sum(map(len, hashes)))
    return names
