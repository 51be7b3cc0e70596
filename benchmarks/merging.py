"""How much of a LoRA's held-out gain a merge keeps, in each format that a base is published in.

python -m benchmarks.merging        # about 25 minutes on one CPU core
"""

import importlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks.measure import shared_file
from benchmarks.models import SMOL
from common.console import quiet
from common.data.rows import Row
from common.flags import Flags
from common.hub import weight_files
from common.run.known_rows import held_out_sample
from fast_lm.export.merged import save_model
from fast_lm.export.opening import open_result
from fast_lm.weights.reader import Weights

# 32 steps of one GSM8K row, and 16 held-out rows.
FLAGS = "--prompt_field question --response_field answer --data_split train[:32] --eval_split train[100:116]"
FLAGS += " --num_epochs 1 --global_batch_size 1 --dtype fp32 --lr_scheduler_type constant"
UPDATES = {"alpha 1, rate 1e-4": "--lora_alpha 1 --learning_rate 1e-4", "alpha 32, rate 5e-5": "--learning_rate 5e-5"}
UPDATES["the default rate"] = ""
# Each format's method in a config, and its writer in tests/published.py.
FOUR_BITS = {
    "INT4": ("compressed-tensors", "int4"),
    "NVFP4": ("compressed-tensors", "nvfp4"),
    "MXFP4": ("compressed-tensors", "mxfp4"),
    "NF4": ("bitsandbytes", "bnb"),
}


def train(folder: Path, more: str) -> Path:
    words = [*FLAGS.split(), *more.split(), "--data", str(shared_file("data/gsm8k_train.jsonl"))]
    command = [sys.executable, "recipes/coder_sft.py", "--use_lora", "--model", SMOL, "--output_dir", str(folder)]
    subprocess.run([*command, *words], check=True, stdout=subprocess.DEVNULL)
    return folder


def published_copies(folder: Path) -> dict[str, Path]:
    """Returns the base in each format."""
    published, tiny = (importlib.import_module(f"tests.{name}") for name in ("published", "tiny"))
    base = weight_files(Flags(model=SMOL).base)[0].parent
    source = Path(shutil.copytree(base, folder / "fp32"))
    save_file(
        {key: x.float() for key, x in load_file(base / "model.safetensors").items()}, source / "model.safetensors"
    )
    copies = {"bf16": base, "FP8": folder / "FP8"}
    tiny.make_fp8(source, copies["FP8"], folder / "twin", block=(64, 64))
    for path in base.glob("*token*"):
        shutil.copyfile(path, copies["FP8"] / path.name)
    for name, (method, writer) in FOUR_BITS.items():
        formats = {True: getattr(published, writer), False: None}
        copies[name] = published.publish(source, folder / name, method, lambda key, of=formats: of["proj" in key])[0]
    return copies


def stock_model(folder: Path, like: Path) -> Any:
    """Loads floats with transformers in bf16, and decodes any other format. Either way it computes in fp32."""
    weights = Weights(Flags(model=str(folder)))
    if not weights.quantization:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).float()
    model = AutoModelForCausalLM.from_pretrained(like, dtype=torch.float32)
    for name, weight in model.named_parameters():
        weight.data = weights.read(name).float()
    return model


@torch.no_grad()
def loss_of(model: Any, rows: list[Row]) -> float:
    total = 0.0
    for row in rows:
        ids, labels = torch.tensor(row.input_ids).long(), torch.tensor(row.labels).long()
        places = (labels >= 0).nonzero()[:, 0]
        logits = model(input_ids=ids[None], logits_to_keep=places - 1).logits[0]
        total += F.cross_entropy(logits, labels[places], reduction="sum").item()
    return total / sum(row.trained_tokens for row in rows)


def merged(run: Path, base: Path, folder: Path, onto_quantized: bool = False) -> float | None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with quiet():
        return save_model(folder, open_result(str(run), model=str(base)).merge(onto_quantized), None)


def main(folder: Path) -> None:
    from peft import PeftModel

    runs = {name: train(folder / f"run{number}", more) for number, (name, more) in enumerate(UPDATES.items())}
    copies, rows, out = published_copies(folder), held_out_sample(folder / "run0"), folder / "merged"
    for kind, base in copies.items():
        before = loss_of(stock_model(base, copies["bf16"]), rows)
        for name, run in runs.items():
            trained = loss_of(PeftModel.from_pretrained(stock_model(base, copies["bf16"]), run / "final"), rows)
            share = merged(run, base, out)
            kept = (before - loss_of(stock_model(out, copies["bf16"]), rows)) / (before - trained)
            print(
                f"{kind}, {name}: {before:.3f} to {trained:.3f}; {kept:.0%} of that gain, {share:.0%} of the update",
                flush=True,
            )

    run = train(folder / "qlora", "--bits 4")
    for onto_quantized in (False, True):
        merged(run, copies["bf16"], out, onto_quantized)
        loss = loss_of(stock_model(out, copies["bf16"]), rows)
        print(f"QLoRA onto the {'4-bit' if onto_quantized else 'original'} base: {loss:.3f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
