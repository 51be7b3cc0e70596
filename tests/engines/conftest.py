import os
import subprocess
import sys
from pathlib import Path

import pytest

# Read at import: the tests' own cache is a temporary one.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


@pytest.fixture(scope="session")
def engines():
    """The folder in which the engines are installed."""
    folder = Path(os.environ.get("ENGINES") or CACHE / "llm-recipes-engines").resolve()
    subprocess.run(["bash", Path(__file__).with_name("install.sh"), sys.executable, folder], check=True)
    return folder


@pytest.fixture(scope="session")
def python(engines):
    """Runs Python with vLLM and lm-evaluation-harness on its path."""

    def call(*words):
        # vLLM wants Triton, and accepts it without a driver only if no GPU is visible.
        own = {"PYTHONPATH": str(engines / "python"), "VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        own |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_CACHE_ROOT": str(engines / "cache")}
        own |= {"TRITON_INTERPRET": "1", "DO_NOT_TRACK": "1"}
        done = subprocess.run([sys.executable, *words], env=os.environ | own, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        return done.stdout

    return call
