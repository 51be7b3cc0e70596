"""Checks this machine and names each fix. It needs only the standard library, so it works before anything else does."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

REQUIREMENTS = Path(__file__).parents[1] / "requirements.txt"


def checks() -> Iterator[tuple[str, str | None]]:
    """Yields each finding, with its fix if it is wrong."""
    recent = tuple(sys.version_info) >= (3, 11)
    yield f"Python {sys.version.split()[0]} ({sys.executable})", None if recent else "install Python 3.11 or later"
    compiler = shutil.which("c++")
    yield f"C++ compiler: {compiler or 'none'}", None if compiler else "install g++; DeepSpeed compiles its CPU ops"
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    fix = "install Python's headers, as in python3-dev; without them no Triton kernel compiles"
    yield f"Python.h: {'found' if has_headers else 'missing'}", None if has_headers else fix
    is_clone = REQUIREMENTS.with_name("Makefile").exists()
    stated = REQUIREMENTS.read_text() if is_clone else "\n".join(importlib.metadata.requires("llm-recipes") or [])
    pins = re.findall(r"^([\w-]+)(?:==(\S+))?", stated, re.MULTILINE)
    fix = "run `make setup`, or `pip install -r requirements.txt`" if is_clone else "install llm-recipes again with pip"
    installed = {}
    for name, _ in pins:
        try:
            installed[name] = importlib.metadata.version(name).split("+")[0]
        except importlib.metadata.PackageNotFoundError:
            installed[name] = "missing"
    wrong = [
        f"{name} is {installed[name]}, tested with {version}" if version else f"{name} is {installed[name]}"
        for name, version in pins
        if installed[name] == "missing" or version not in ("", installed[name])  # a package states only ranges
    ]
    yield (
        "Libraries: " + ("; ".join(wrong) or f"all {len(pins)} {'as tested' if is_clone else 'installed'}"),
        fix if wrong else None,
    )
    if installed["torch"] != "missing":
        yield from gpu_checks()


def gpu_checks() -> Iterator[tuple[str, str | None]]:
    import torch

    report = subprocess.run(["nvidia-smi"], capture_output=True, text=True).stdout if shutil.which("nvidia-smi") else ""
    driver, needed = re.search(r"CUDA Version: *(\d+)\.\d+", report), torch.version.cuda
    if driver and needed:  # a driver runs every minor version of its major one
        fix = f"update the NVIDIA driver to one for CUDA {needed}, or install a torch built for CUDA {driver[1]}"
        yield f"Driver's {driver[0]}; torch's: {needed}", None if int(driver[1]) >= int(needed.split(".")[0]) else fix
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            slow = "" if gpu.major >= 8 else "; older than Ampere, so no bf16 and no variable-length attention"
            yield f"GPU {index}: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB{slow}", None
    elif driver or torch.cuda.device_count():
        fix = "update the NVIDIA driver, and check CUDA_VISIBLE_DEVICES" if needed else "install torch's CUDA build"
        yield "GPUs: the driver lists some, but torch can use none", fix
    else:
        yield "GPUs: none, so recipes run on the CPU", None


def run(arguments: object = None) -> None:
    results = list(checks())
    for finding, fix in results:
        print(f"FIX  {finding}\n     -> {fix}" if fix else f"ok   {finding}")
    sys.exit(any(fix for _, fix in results))


if __name__ == "__main__":
    run()
