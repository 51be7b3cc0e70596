"""What the fork server imports once for all test runs."""

import gc
import importlib
import os
import runpy
import tempfile
from pathlib import Path

import torch

torch.set_num_threads(1)
# These start CUDA when they find it, and a process that has done so cannot fork.
ON_CPU_ONLY = ["bitsandbytes", "deepspeed", "peft", "lightning.fabric", "transformers.trainer", "fast_lm.drafts"]
MODELS = ["llama", "deepseek_v3", "mixtral", "qwen3_moe"]

for name in ("matplotlib.figure", "matplotlib.backends.backend_agg", "transformers", "pyarrow.parquet"):
    importlib.import_module(name)
if os.environ.get("DEVICE") == "cpu":
    for name in ON_CPU_ONLY:
        importlib.import_module(name)
    assert importlib.import_module("deepspeed.ops").__compatible_ops__  # found by running compilers: over a second
    for name in MODELS:
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")  # built once
with tempfile.TemporaryDirectory() as folder:  # loads the fonts
    runpy.run_path(str(Path(__file__).parents[1] / "common/run/curves.py"))["plot_curves"]({}, Path(folder) / "x.png")
gc.freeze()  # DeepSpeed and Trainer collect often, and would walk all of these modules each time
