"""The host memory that this process may use."""

import contextlib
from pathlib import Path

import psutil


def host_memory(cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """Returns the machine's bytes, or less if a container or Slurm has set a limit."""
    limits = [psutil.virtual_memory().total]
    lines = own.read_text().splitlines() if own.exists() else []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # in cgroups of version 1, and of version 2
        for folder in (Path(group), *Path(group).parents):
            with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
                limits.append(int((cgroups / controllers / folder.relative_to("/") / name).read_text()))
    return min(limits)
