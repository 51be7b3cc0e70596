"""Runs a command in a fresh process and reports its time and peak memory."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from common.data.prepare import prepare_data
from common.data.rows import Rows
from common.data.tokenizer import load_tokenizer
from common.flags import Flags

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("SHARED") or ROOT.parent / "shared")
GB = 1e9
# Runs a script, and at its end notes this process's peaks. A child's own rusage would count its parent's peak too.
WRAPPER = """
import json, os, re, runpy, sys
sys.argv = sys.argv[1:]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    import torch
    resident = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    on_gpu = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0
    with open(os.path.join(os.environ["PEAKS"], str(os.getpid())), "w") as file:
        json.dump([resident, on_gpu], file)
"""


@dataclass
class Measured:
    seconds: float
    resident_bytes: int  # of the largest rank, loading included
    gpu_bytes: int
    output: str

    @property
    def peak_bytes(self) -> int:
        return self.gpu_bytes or self.resident_bytes


def measure(script: str, flags: dict[str, Any], ranks: int = 1) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        peaks, wrapper = Path(folder) / "peaks", Path(folder) / "wrapper.py"
        peaks.mkdir()
        wrapper.write_text(WRAPPER)
        words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        # Both sides go through the launcher, so both get the same environment.
        command = ["bash", str(ROOT / "launch" / "torchrun.sh"), str(wrapper), str(ROOT / script), *words]
        environment = os.environ | {"PEAKS": str(peaks), "PYTHON": sys.executable}
        environment |= {
            "GPUS": str(ranks),
            "DEVICE": "cuda" if torch.cuda.device_count() >= ranks and os.environ.get("DEVICE") != "cpu" else "cpu",
        }
        started = time.perf_counter()
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise SystemExit(f"{script} failed:\n{done.stdout[-3000:]}")
        resident, on_gpu = map(max, zip(*(json.loads(path.read_text()) for path in peaks.iterdir()), strict=True))
        return Measured(time.perf_counter() - started, resident, on_gpu, done.stdout)


def verdict(value: float, limit: float, at_least: bool = False) -> str:
    holds = value >= limit if at_least else value <= limit
    return f"{value:.2f} (target: {'at least' if at_least else 'at most'} {limit:g}; {'met' if holds else 'MISSED'})"


def shared_file(name: str) -> Path:
    if not (SHARED / name).exists():
        raise SystemExit(f"This benchmark needs {SHARED / name}. Set SHARED; docs/performance.md lists the files.")
    return SHARED / name


def quietly() -> contextlib.AbstractContextManager[Any]:
    return contextlib.redirect_stdout(io.StringIO())


def quiet_rows(flags: Flags) -> Rows:
    with quietly():
        return prepare_data(flags, load_tokenizer(flags)).train
