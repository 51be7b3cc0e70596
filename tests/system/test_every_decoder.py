"""Every decoder of transformers against the stock model, and the table of docs/models.md, which shows the results.
`python -m tests.system.test_every_decoder` prints that table."""

import contextlib
import io
import os
import shutil
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path

from tests.decoders import DECODERS, train_through_main, try_decoder
from tests.harness import ROOT, run

# model type -> its name, the formats that it is published in, and the configs to plan.
FEATURED = {
    "llama": ("Llama 3", "bf16, bnb-4bit", "Llama-3.1-8B"),
    "mixtral": ("Mixtral", "bf16", "Mixtral-8x7B-v0.1"),
    "qwen3": ("Qwen3", "bf16, FP8", "Qwen3-8B"),
    "qwen3_moe": ("Qwen3-MoE", "bf16, FP8", "Qwen3-30B-A3B"),
    "qwen3_5": ("Qwen3.5", "bf16", "Qwen3.5-27B"),
    "qwen3_5_moe": ("Qwen3.5-MoE", "bf16, NVFP4 with FP8", "Qwen3.5-35B-A3B"),
    "gemma4": ("Gemma 4", "bf16, NVFP4", "gemma-4-26B-A4B"),
    "gpt_oss": ("gpt-oss", "MXFP4", "gpt-oss-20b"),
    "nemotron_h": ("Nemotron 3", "bf16", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
    "deepseek_v3": ("DeepSeek-V3, Kimi-K2", "FP8", "DeepSeek-V3"),
    "deepseek_v4": ("DeepSeek-V4", "FP8 with FP4 experts", "DeepSeek-V4-Flash"),
    "glm_moe_dsa": ("GLM-5", "FP8", "GLM-5.2-FP8"),
    "kimi_k25": ("Kimi K2.5", "INT4", "Kimi-K2.5"),
}
CARDS = [(1, 24), (1, 48), (1, 80), (2, 80), (4, 80), (8, 80), (16, 80)]
BATCHING = {"packed": "yes", "padded": "no, padded", "single": "no, one row at a time"}


def smallest_cards(config, folder):
    """The least of CARDS that qlora_moe's default run is planned to fit, with rows of 1,024 tokens."""
    shutil.copyfile(config, folder / "config.json")
    for gpus, gib in CARDS:
        flags = {"plan_gpus": gpus, "gpu_memory_gb": gib, "micro_batch_size": 1, "output_dir": folder / "plan"}
        flags["offload_weights"] = False  # with that, one card would do for all
        if (plan := run("qlora_moe", "--dry_run", model=folder, **flags).plan)["fits"]:
            return f"{config.stem}: {plan['peak_bytes_per_rank'] / 2**30:.0f} GiB on {gpus} x {gib}"
    return f"{config.stem}: more than {gpus} x {gib}"


def table(results, memory):
    """Returns the lines of the table of featured families, and of the list of all others."""
    lines = ["| family | packed | 4-bit | published formats | planned memory |", "|---|---|---|---|---|"]
    for model_type, (name, formats, config) in FEATURED.items():
        outcome, cause = results[model_type]
        lines.append(
            f"| **{name}** | {BATCHING[outcome]} | {'no' if cause else 'yes'} | {formats} | {memory(config)} |"
        )
    others = defaultdict(list)
    for model_type, (outcome, cause) in results.items():
        if model_type not in FEATURED:
            others[outcome + (", not in 4 bits" if cause and outcome in BATCHING else "")].append(model_type)
    lines.append("")
    for outcome in sorted(others, key=lambda outcome: (outcome.split(",")[0] not in BATCHING, outcome)):
        item = f"- **{outcome.capitalize()}:** {', '.join(others[outcome])}"
        lines += textwrap.wrap(item, 120, subsequent_indent="  ", break_on_hyphens=False)
    return lines


def try_all(folder):
    return {model_type: try_decoder(folder / model_type, model_type) for model_type in DECODERS}


def test_each_decoder_equals_the_stock_model_or_is_refused_with_its_cause(tmp_path, subtests):
    results = {}
    for model_type in DECODERS:
        with subtests.test(model_type):
            results[model_type] = try_decoder(tmp_path / model_type, model_type)
            if results[model_type][0] in BATCHING:
                train_through_main(tmp_path / model_type)
    built = {model_type: result for model_type, result in results.items() if result[0] != "not built"}
    refused = {model_type: cause for model_type, (_, cause) in built.items() if cause}
    assert len(built) >= 140 and len(refused) <= 8, refused
    page = (ROOT / "docs" / "models.md").read_text()
    for line in table(results, lambda config: "MEMORY"):
        assert line.partition("MEMORY")[0] in page, "Print the table again, and put it in docs/models.md."


if __name__ == "__main__":
    configs = Path(os.environ.get("SHARED") or ROOT.parent / "shared") / "configs"
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        lines = table(try_all(Path(name)), lambda config: smallest_cards(configs / f"{config}.json", Path(name)))
    print("\n".join(lines))
