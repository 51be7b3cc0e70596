"""Parquet caches written by jllm, read as they are: rows of one length, padded on the right."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
from transformers import PreTrainedTokenizerFast

from common import ranks
from common.console import Progress
from common.data.cache import ParquetPartition, reading
from common.data.rows import IGNORE, Row, Rows
from common.data.stats import DataStats
from common.errors import UserError
from common.files import digest, file_digest


def is_jllm_cache(folder: Path) -> bool:
    # Spark also leaves hidden .crc files, one for each of its files.
    markers = [path for path in folder.glob(".*.crc") if not (folder / path.name[1:-4]).is_file()]
    markers = [path for path in markers if not re.search(r"^\.(part-\d|_)|\.parquet\.crc$", path.name)]
    return folder.is_dir() and bool(markers or any(folder.glob("*/*-[0-9][0-9][0-9][0-9][0-9].gzip.parquet")))


class JllmPartition(ParquetPartition):
    """Reads one of jllm's parquet files, and removes each row's padding."""

    def __init__(
        self, path: Path, loaded: dict[Path, pa.Table], tokenizer: PreTrainedTokenizerFast, vocab_size: int
    ) -> None:
        super().__init__(path, loaded)
        self.eos, self.vocab_size = tokenizer.eos_token_id, vocab_size
        self.pads = {0, tokenizer.pad_token_id, tokenizer.eos_token_id}
        self.measured: tuple[np.ndarray, np.ndarray] | None = None

    def decode(self, table: pa.Table | pa.RecordBatch, index: int, number: int) -> Row:
        origin = f"{self.path}, row {number + 1}"
        ids = np.array(table["input_ids"][index].values)
        labels = np.array(table["labels"][index].values) if "labels" in table.column_names else ids
        if len(ids) != len(labels) or not len(ids) or ids.min() < 0 or max(ids.max(), labels.max()) >= self.vocab_size:
            raise UserError(
                f"{origin} does not fit this model's vocabulary. Give the model that the cache was made for."
            )
        length = len(ids)
        if labels[-1] in self.pads:
            # Only the trailing run is padding: a 0 elsewhere is a real token.
            length = int(np.flatnonzero(labels != labels[-1]).max(initial=-1)) + 1
            if labels[-1] == ids[length] == self.eos and length and labels[length - 1] != IGNORE:
                length += 1  # the run starts with the real EOS
        return Row.of(ids[:length], labels[:length], origin)

    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        if self.measured is None:
            sizes = np.zeros((2, len(self)), dtype=np.int32)
            for index in range(len(self)):
                row = self.row(index)
                sizes[:, index] = len(row), row.trained_tokens
            self.measured = sizes[0], sizes[1]
        return self.measured


def open_jllm_cache(folder: Path, tokenizer: PreTrainedTokenizerFast, vocab_size: int) -> tuple[Rows, DataStats, str]:
    """Returns the rows, what was left out, and a fingerprint. Rank 0 reads every partition, so damage shows early."""
    loaded: dict[Path, pa.Table] = {}
    partitions = [JllmPartition(path, loaded, tokenizer, vocab_size) for path in sorted(folder.glob("*/*.parquet"))]
    _check_counts(folder, partitions)

    def scan() -> tuple[np.ndarray, str]:
        empty, start = [], 0
        with Progress("checking", len(partitions), "partitions") as progress:
            for partition in partitions:
                empty.append(start + np.flatnonzero(partition.sizes()[1] == 0))
                start += len(partition)
                progress.advance()
        return np.concatenate(empty), digest([file_digest(partition.path) for partition in partitions])

    empty, fingerprint = ranks.on_main(scan)
    stats = DataStats()
    if len(empty):
        stats.dropped["nothing to train"] = len(empty)
    return Rows(partitions, without=empty), stats, fingerprint


def _check_counts(folder: Path, partitions: list[JllmPartition]) -> None:
    markers = sorted(folder.glob(".*.crc"))
    if not markers:
        raise UserError(f"{folder} has no hidden .crc count file, so jllm did not finish it. Restore or rebuild it.")
    for marker in markers:
        name, fields = marker.name[1 : -len(".crc")], marker.read_text(encoding="utf-8-sig", errors="replace").split()
        if len(fields) not in (2, 4) or not all(field.isdigit() for field in fields):
            raise UserError(f"{marker} must hold two or four whole numbers, the row count first. Restore it.")
        own = [part for part in partitions if re.fullmatch(rf"{re.escape(name)}(-part-\d+)?", part.path.parent.name)]
        found, expected = sum(map(len, own)), int(fields[0])
        if found != expected or not own:
            with reading(_first_missing(folder, name, own, fields)):
                raise OSError(f"{marker.name} counts {expected:,} rows, but the files hold {found:,}")
    counted = {marker.name[1 : -len(".crc")] for marker in markers}
    for partition in partitions:
        if not counted & {partition.path.parent.name, re.sub(r"-part-\d+$", "", partition.path.parent.name)}:
            raise UserError(f"{partition.path.parent} has no .crc count file, so jllm did not finish it. Rebuild it.")


def _first_missing(folder: Path, name: str, own: list[JllmPartition], fields: list[str]) -> Path:
    """Returns the best guess at the file that is gone, from the gaps in the numbering."""
    if len(fields) == 2:
        folders = sorted({part.path.parent for part in own})
        expected = [folder / f"{name}-part-{number:05d}" for number in range(len(folders))]
        return next((path for path in expected if path not in folders), folder / f"{name}-part-*")
    if not own:
        return folder / name
    suffix = own[0].path.name[len(name) + 6 :]
    files = -(-int(fields[0]) // max(int(fields[2]), 1))
    expected = [folder / name / f"{name}-{number:05d}{suffix}" for number in range(files)]
    return next((path for path in expected if not path.exists()), folder / name)
