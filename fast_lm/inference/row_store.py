"""Tensors computed for a row, kept on disk under the row's content, so that any rank and any later epoch finds them."""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save

from common import ranks
from common.console import gib
from common.data.rows import Row
from common.errors import UserError
from common.files import write_file

Tensors = dict[str, torch.Tensor]


def _read(path: Path) -> Tensors | None:
    try:
        return load(path.read_bytes())
    except (FileNotFoundError, SafetensorError):  # never written, or cut by a power failure
        return None


class RowStore:
    """A folder of tensors, with one file for each row."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._readers = ThreadPoolExecutor(4)
        self._ahead: list[dict[Path, Future[Tensors | None]]] = []  # for this step and the next

    def require_space(self, size: int, fix: str) -> None:
        """Stops unless the disk has room for `size` bytes in all."""
        self.folder.mkdir(parents=True, exist_ok=True)
        stored = sum(path.stat().st_size for path in self.folder.glob("*/*.safetensors"))
        if size - stored > (free := shutil.disk_usage(self.folder).free):
            raise UserError(f"{self.folder} needs {gib(size - stored)} more, but its disk has {gib(free)} free. {fix}")

    def _path(self, row: Row) -> Path:
        name = xxhash.xxh3_128_hexdigest(row.input_ids.tobytes() + row.labels.tobytes())
        return self.folder / name[:2] / f"{name}.safetensors"

    def prefetch(self, rows: list[Row]) -> None:
        """Starts to read the next step's rows in the background."""
        reads = {path: self._readers.submit(_read, path) for path in map(self._path, rows)}
        self._ahead = [*self._ahead[-1:], reads]

    def get(self, row: Row) -> Tensors | None:
        path = self._path(row)
        ahead = next((reads.pop(path) for reads in self._ahead if path in reads), None)
        tensors = (ahead and ahead.result()) or _read(path)  # it may have been written since
        return tensors and {name: tensor.to(ranks.device(), non_blocking=True) for name, tensor in tensors.items()}

    def put(self, row: Row, tensors: Tensors) -> None:
        path = self._path(row)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, save({name: tensor.contiguous().cpu() for name, tensor in tensors.items()}), durable=False)
