"""How time and memory grow with the rows of a file, the size of a corpus, and the size of a checkpoint."""

import json
import random
import statistics
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.measure import GB, measure, verdict
from benchmarks.models import SMOL, real_or_random
from common.files import write_json

WORDS = ["the", "a", "river", "stone", "light", "runs", "over", "under", "old", "green", "and", "quietly", "house"]


def corpus(folder: Path) -> None:
    """zero_lora on 2 and 20 million tokens. The model is tiny, so that the data path is what shows."""
    tokenizer = AutoTokenizer.from_pretrained(real_or_random(SMOL, folder))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=len(tokenizer), **sizes)).save_pretrained(
        folder / "model"
    )
    tokenizer.save_pretrained(folder / "model")
    results, generator = [], random.Random(0)
    for millions in (2, 20):
        with (folder / f"{millions}.txt").open("w") as file:
            for _ in range(millions * 1000):
                file.write(" ".join(generator.choices(WORDS, k=999)) + "\n")
        flags = {"model": folder / "model", "data": folder / f"{millions}.txt", "cache_dir": folder, "max_length": 256}
        flags |= {
            "partition_tokens": 2**20,
            "max_steps": 40,
            "eval_fraction": 0,
            "output_dir": folder / f"run{millions}",
        }
        peak = measure("recipes/zero_lora.py", flags).resident_bytes
        lines = (folder / f"run{millions}" / "metrics.jsonl").read_text().splitlines()
        results.append((peak, statistics.median(json.loads(line)["train/seconds"] for line in lines)))
        print(f"  {millions:>2} million tokens: {peak / GB:.2f} GB, {results[-1][1]:.3f} s a step", flush=True)
    print(f"  memory: {verdict(results[1][0] / results[0][0], 1.2)}")
    print(f"  time a step: {verdict(results[1][1] / results[0][1], 1.1)}")


def write_fp8_checkpoint(folder: Path) -> int:
    """DeepSeek-V3's layout with random values, a shard for each layer. Returns its size."""
    config = AutoConfig.for_model(
        "deepseek_v3", vocab_size=4096, hidden_size=1024, intermediate_size=2048, moe_intermediate_size=1024,
        num_hidden_layers=11, first_k_dense_replace=1, n_routed_experts=64, num_attention_heads=8,
        num_key_value_heads=8, q_lora_rank=256,
    )  # fmt: skip
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in AutoModelForCausalLM.from_config(config).state_dict().items()}
    for name in [name for name in shapes if ".experts." in name]:
        del shapes[name]
        parts = ("down",) if "down" in name else ("gate", "up")
        shapes |= {
            f"{name.rpartition('.')[0]}.{expert}.{part}_proj.weight": torch.Size([1024, 1024])
            for expert in range(64)
            for part in parts
        }
    folder.mkdir()
    weight_map: dict[str, Any] = {}
    for layer in [*map(str, range(11)), "weight"]:
        tensors = {}
        for name, shape in shapes.items():
            if [*name.split("."), "weight"][2] != layer:
                continue
            if "proj" in name:
                tensors[name] = torch.randint(0, 120, shape, dtype=torch.uint8).view(torch.float8_e4m3fn)
                tensors[f"{name}_scale_inv"] = torch.full([-(-size // 128) for size in shape], 1e-4)
            else:
                tensors[name] = torch.randn(shape).bfloat16()
        save_file(tensors, folder / f"model-{layer}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"model-{layer}.safetensors")
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    write_json(
        folder / "config.json",
        config.to_dict() | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    )
    return sum(path.stat().st_size for path in folder.iterdir())


def loading(folder: Path) -> None:
    """Two ranks load an FP8 checkpoint. Expert parallelism quantises it; ZeRO-3 then finds it in the cache."""
    print(f"  checkpoint: {write_fp8_checkpoint(folder / 'model') / GB:.2f} GB")
    for name, own in (("expert parallelism", {"ep_size": 2}), ("ZeRO-3", {"deepspeed": "zero3_offload.json"})):
        measured = measure(
            "benchmarks/load_only.py",
            {"model": folder / "model", "data": "none", "cache_dir": folder, "lora_experts": False, **own},
            ranks=2,
        )
        share = int(measured.output.split("bytes held:")[1].split()[0])
        print(f"  {name}: share {share / GB:.2f} GB, peak {measured.peak_bytes / GB:.2f} GB, {measured.seconds:.0f} s")
        print(f"    GB above the share: {verdict((measured.peak_bytes - share) / GB, 1)}", flush=True)
