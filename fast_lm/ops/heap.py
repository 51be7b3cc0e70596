"""On the CPU, tensors live in glibc's heap. Each page that goes back to the system costs a fault when it is next used,
and each that does not counts towards the peak."""

import ctypes
import platform

import psutil
import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGE_STATE_ELEMENTS = 2**20  # below this, a block's holes are not worth their page faults
ALLOWED_HOLE_BYTES = 2**28

_most_in_use = 0


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def reuse_freed_tensors() -> None:
    """Has glibc keep freed tensors of under 32 MiB in its heap."""
    if libc := _glibc():
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        libc.mallopt(M_TRIM_THRESHOLD, 2**27)


def trim() -> None:
    """Gives the heap's free pages back to the system."""
    if libc := _glibc():
        libc.malloc_trim(0)


def release_holes(state: torch.Tensor) -> None:
    """Trims the heap if its holes have begun to raise the peak. An aligned tensor does not fit the hole that one of its
    own size left, so forward leaves gigabytes of them."""
    global _most_in_use
    if state.is_cpu and state.numel() >= LARGE_STATE_ELEMENTS and _resident_bytes() > _most_in_use + ALLOWED_HOLE_BYTES:
        trim()
        _most_in_use = max(_most_in_use, _resident_bytes())
