"""Tokenises on every core. Finished chunks stay on disk until the cache is complete, so no interruption loses them."""

import gc
import itertools
import json
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from common import stop
from common.console import Progress
from common.data.encode import Encoder, Piece
from common.data.opening import Record
from common.data.stats import DataStats
from common.errors import UserError
from common.files import write_file

CHUNK_CHARACTERS = 2**19
_encoder: Encoder  # of a worker


def cores() -> int:
    return len(os.sched_getaffinity(0))


def _chunks(records: Iterable[Record]) -> Iterator[tuple[str, list[Record]]]:
    """Yields runs of records, each with a digest of its content."""
    chunk, size, hasher = [], 0, xxhash.xxh3_128()
    for record in records:
        chunk.append(record)
        content = (
            f"{record.origin}{record.continues}{record.value if isinstance(record.value, str) else repr(record.value)}"
        )
        hasher.update(content.encode(errors="surrogatepass"))
        if (size := size + len(content)) >= CHUNK_CHARACTERS:
            yield hasher.hexdigest(), chunk
            chunk, size, hasher = [], 0, xxhash.xxh3_128()
    if chunk:
        yield hasher.hexdigest(), chunk


def _encode(encoder: Encoder, records: list[Record]) -> bytes:
    """Returns the records' pieces and stats, compressed and behind a checksum."""
    pieces = list(encoder.pieces(records, stats := DataStats()))
    index = [(len(piece.ids), piece.labels is not None, *piece[2:]) for piece in pieces]
    arrays = [array for piece in pieces for array in (piece.ids, piece.labels) if array is not None]
    header = json.dumps([index, stats.as_json()]).encode()
    content = len(header).to_bytes(8) + header + b"".join(np.asarray(array, np.int32).tobytes() for array in arrays)
    packed = len(content).to_bytes(8) + pa.compress(content, "zstd", asbytes=True)
    return xxhash.xxh3_64_digest(packed) + packed


def _decode(stored: bytes, stats: DataStats) -> Iterator[Piece]:
    content = pa.decompress(stored[16:], int.from_bytes(stored[8:16]), "zstd", asbytes=True)
    start = 8 + int.from_bytes(content[:8])
    (index, own_stats), numbers = json.loads(content[8:start]), np.frombuffer(content, np.int32, offset=start)
    stats.add(DataStats.from_json(own_stats))
    for length, has_labels, *facts in index:
        yield Piece(numbers[:length], numbers[length : 2 * length] if has_labels else None, *facts)
        numbers = numbers[length * (1 + has_labels) :]


def _start_worker(encoder: Encoder, parent: int) -> None:
    global _encoder
    _encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    stop.follow(parent)  # an orphan would keep the cache locked


def _work(records: list[tuple[str, Any, bool]]) -> bytes:
    return _encode(_encoder, list(itertools.starmap(Record, records)))


def tokenise_on_all_cores(encoder: Encoder, records: Iterable[Record], folder: Path | None) -> Iterator[Piece]:
    """Yields the records' pieces in order, and fills the encoder's stats. Finished chunks are kept in `folder`."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    chunks = _chunks(records)
    if len(first := list(itertools.islice(chunks, 2))) < 2:
        yield from encoder.pieces(first[0][1] if first else [], encoder.stats)
        return
    gc.freeze()  # else each collection walks, and so copies, all that the workers inherit
    waiting: deque[tuple[Path | None, int, bytes | Future[bytes]]] = deque()
    pool = ProcessPoolExecutor(cores(), multiprocessing.get_context("fork"), _start_worker, (encoder, os.getpid()))

    def finish_oldest() -> Iterator[Piece]:
        path, count, result = waiting.popleft()
        if isinstance(result, Future):
            result = result.result()
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_file(path, result, durable=False)
        progress.advance(count)
        return _decode(result, encoder.stats)

    try:
        with Progress("tokenising", None, "records") as progress:
            for name, chunk in itertools.chain((first.pop(0) for _ in range(2)), chunks):
                path = folder and folder / name
                stored = path.read_bytes() if path and path.exists() else b""
                is_complete = stored[:8] == xxhash.xxh3_64_digest(stored[8:])
                plain = [(record.origin, record.value, record.continues) for record in chunk]  # quicker to send
                waiting.append((path, len(chunk), stored if is_complete else pool.submit(_work, plain)))
                if len(waiting) > 2 * cores():
                    yield from finish_oldest()
            while waiting:
                yield from finish_oldest()
    except BrokenProcessPool:
        raise UserError(
            "A tokenising process was killed, perhaps for lack of memory. The same command continues."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
