"""What a run folder knows of its rows: the hashes of those that it trains on, for `eval`, and a few held-out ones, for
`export`. Neither goes into a result."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from common.data.prepare import Data
from common.data.rows import Row, row_hash
from common.files import write_file
from common.flags import Flags

TRAINED, HELD_OUT = "trained_rows.bin", "held_out_rows.safetensors"
MOST_HELD_OUT = 32
HASHES_AT_A_TIME = 2**22


def record_rows(folder: Path, data: Data, config: Flags) -> None:
    """Writes both files, unless a resumed run has them. Call it on rank 0."""
    if config.found.is_resumed and (folder / TRAINED).exists():
        return
    (folder / HELD_OUT).unlink(missing_ok=True)
    if len(data.held_out) and not (data.is_grouped or data.new_tokens):  # those are not judged by cross-entropy
        stride = max(1, len(data.held_out) // MOST_HELD_OUT)
        rows = [row for index, row in enumerate(data.held_out) if index % stride == 0][:MOST_HELD_OUT]
        write_file(folder / HELD_OUT, save({str(n): np.stack([x.input_ids, x.labels]) for n, x in enumerate(rows)}))

    partial = folder / f".partial-{TRAINED}"
    adapter = config.found.initial_adapter
    first_stage = adapter.files.run_folder if adapter and adapter.files else None
    with partial.open("wb") as file:
        if first_stage and (first_stage / TRAINED).exists():
            with (first_stage / TRAINED).open("rb") as earlier:
                shutil.copyfileobj(earlier, file)
        for rows_of_source in getattr(data.train, "corpora", [data.train]):
            for hashes in rows_of_source.hashes():
                file.write(hashes.tobytes())
    partial.replace(folder / TRAINED)


def trained_origins(folder: Path, rows: Iterable[Row]) -> set[str]:
    """Returns the origins of those of the rows that the run in this folder has trained on."""
    origins, hashes = zip(*((row.origin, row_hash(row.input_ids)) for row in rows), strict=True)
    wanted = np.array(hashes, dtype=np.uint64)
    is_trained = np.zeros(len(wanted), dtype=bool)
    with (folder / TRAINED).open("rb") as file:
        while len(known := np.fromfile(file, np.uint64, HASHES_AT_A_TIME)):
            is_trained |= np.isin(wanted, known)
    return {origins[index] for index in np.flatnonzero(is_trained)}


def held_out_sample(folder: Path) -> list[Row]:
    """Returns the held-out rows that the folder has, shortest first."""
    stored = load((folder / HELD_OUT).read_bytes()) if (folder / HELD_OUT).exists() else {}
    return sorted((Row(ids, labels, name) for name, (ids, labels) in sorted(stored.items())), key=len)
