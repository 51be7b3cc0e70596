"""`.pth` and `.bin` files, memory-mapped and opened only with `weights_only`, so that they cannot run code."""

import pickle
import pickletools
import struct
import zipfile
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from common.console import say
from common.errors import UserError
from common.files import digest


def load_pickled(path: Path, cache: Path) -> dict[str, Any]:
    """Returns the tensors of a torch.save file, and refuses one that holds anything else."""
    try:
        return dict(torch.load(_in_protocol_2(path, cache), map_location="cpu", mmap=True, weights_only=True))
    except (pickle.UnpicklingError, zipfile.BadZipFile, RuntimeError, ValueError, EOFError, StopIteration):
        raise UserError(
            f"{path} is damaged, or holds more than tensors and cannot be opened safely. "
            "Download it again, or give the model in safetensors."
        ) from None


def _in_protocol_2(path: Path, cache: Path) -> Path:
    """Returns the file, or a cached copy with its index in protocol 2: `weights_only` reads no later one."""
    with zipfile.ZipFile(path) as archive:
        index = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        if index[1] < 4:
            return path
        copy = cache / "pickled" / f"{digest([(entry.filename, entry.CRC) for entry in archive.infolist()])}.pth"
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_suffix(".lock")):
            if not copy.exists():
                say(f"{path} uses pickle protocol {index[1]}; writing a copy that can be opened safely, {copy}")
                writer = torch._C.PyTorchFileWriter(str(copy.with_suffix(".partial")))
                for name in archive.namelist():
                    record = name.partition("/")[2]
                    if record == "data.pkl" or record == "byteorder" or record.startswith("data/"):
                        content = _respell(index) if record == "data.pkl" else archive.read(name)
                        writer.write_record(record, content, len(content))
                writer.write_end_of_file()
                copy.with_suffix(".partial").rename(copy)
    return copy


def _respell(index: bytes) -> bytes:
    """Rewrites a pickle in protocol 2, opcode by opcode; nothing is unpickled. Strings stay apart until the end, as a
    global takes two for its name."""
    operations = list(pickletools.genops(index))
    ends = [start for _, _, start in operations[1:]] + [len(index)]
    parts: list[bytes | str] = []
    memo: list[str | None] = []
    for (operation, argument, start), end in zip(operations, ends, strict=True):
        value: Any = argument
        if operation.name in ("SHORT_BINUNICODE", "BINUNICODE"):
            parts.append(value)
        elif operation.name == "MEMOIZE":
            memo.append(parts[-1] if isinstance(parts[-1], str) else None)
            if memo[-1] is None:
                parts.append(pickle.LONG_BINPUT + struct.pack("<I", len(memo) - 1))
        elif operation.name in ("BINGET", "LONG_BINGET") and memo[value] is not None:
            parts.append(memo[value] or "")
        elif operation.name == "STACK_GLOBAL":
            parts[-2:] = [pickle.GLOBAL + "".join(f"{name!s}\n" for name in parts[-2:]).encode()]
        elif operation.name not in ("PROTO", "FRAME"):
            parts.append(index[start:end])

    def spelled(text: str) -> bytes:
        return pickle.BINUNICODE + struct.pack("<I", len(text.encode())) + text.encode()

    return b"\x80\x02" + b"".join(spelled(part) if isinstance(part, str) else part for part in parts)
