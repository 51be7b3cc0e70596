"""CUDA tensors with shapes and no values, forward and backward, without a GPU. Import this before torch."""

import ctypes
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path


def _install_hooks() -> None:
    assert "torch" not in sys.modules, "torch looks for its CUDA hooks only once"
    root = Path(importlib.util.find_spec("torch").origin).parent  # type: ignore[union-attr, arg-type]
    if (root / "lib" / "libtorch_cuda.so").exists():  # a CUDA build has its own
        return
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("hooks.cpp"), f"{folder}/hooks.so"
        linking = [f"-L{root}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{root}/lib"]
        command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", str(source), *linking, "-o", library]
        subprocess.run(command, check=True)
        ctypes.CDLL(str(root / "lib" / "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
        ctypes.CDLL(library)


_install_hooks()
