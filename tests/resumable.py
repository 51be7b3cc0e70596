"""One set-up for each recipe and engine, with dropout on and a second epoch, for the tests of interrupted runs."""

from tests.reference import assert_same_weights

SETUPS = {
    "qlora_moe": ("qlora_moe", "deepseek_v3", {"ranks": 2, "lora_r": 4, "lora_dropout": 0.1}),
    "eagle_draft": ("eagle_draft", "llama", {"ttt_steps": 2, "draft_vocab_size": 160, "cache_features": True}),
    "coder_sft": ("coder_sft", "llama", {"use_lora": True, "bits": 4}),
    "zero_lora": ("zero_lora", "llama", {"ranks": 2, "zero_stage": 3, "lora_dim": 4, "lora_dropout": 0.1}),
    "lit_lora_pretrain": ("lit_lora_pretrain", "llama", {"ranks": 2, "warmup_steps": 2}),
    "qlora_moe-zero3": ("qlora_moe", "mixtral", {"deepspeed": "zero3_offload.json", "lora_dropout": 0.1}),
    "coder_sft-ddp": ("coder_sft", "llama", {"ranks": 2, "use_lora": True}),
    "coder_sft-zero3": ("coder_sft", "llama", {"ranks": 2, "deepspeed": "zero3.json", "lr_scheduler_type": "cosine"}),
    "zero_lora-stage0": ("zero_lora", "llama", {"lora_dim": 4, "lora_dropout": 0.1}),
    "zero_lora-offload": ("zero_lora", "llama", {"offload": True, "dtype": "bf16"}),
    "lit_lora_pretrain-fp16": ("lit_lora_pretrain", "llama", {"dtype": "fp16", "use_lora": False}),
}
RECIPES = [name for name in SETUPS if "-" not in name]
STEPS = 5
MEASURED = {"train/seconds", "train/tokens_per_second", "train/peak_memory_gb", "train/mfu"}


def starter(name, model_of, pairs):
    recipe, family, own = SETUPS[name]
    model = model_of(family, num_hidden_layers=8) if recipe == "eagle_draft" else model_of(family)
    defaults = {
        "model": model,
        **pairs,
        "max_steps": STEPS,
        "learning_rate": 2e-3,
        "save_steps": 1,
        "keep_checkpoints": 2,
    }

    def start(launch, folder, **flags):
        flags = defaults | {"output_dir": folder} | own | flags
        if recipe == "qlora_moe" and not flags.get("deepspeed"):  # a tiny model would never choose to split its experts
            flags.setdefault("ep_size", flags.get("ranks"))
        return launch(recipe, **flags)

    return start


def assert_identical(result, unbroken):
    def without_times(metrics):
        return [{key: value for key, value in line.items() if key not in MEASURED} for line in metrics]

    assert [line["step"] for line in result.metrics] == list(range(STEPS + 1))
    assert without_times(result.metrics) == without_times(unbroken.metrics)
    assert_same_weights(result, unbroken, exact=True)
    assert not list(result.folder.glob(".partial-*"))
