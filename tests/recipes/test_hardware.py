"""What a run does about the hardware that it finds."""

import json
from unittest import mock

import pytest
import torch

from common import Flags, RecipeFlags
from common.data.batches import Batch
from fast_lm.model.build import empty_model
from fast_lm.model.check import probe_rows
from fast_lm.model.family import routers
from fast_lm.model.load import load_weights
from fast_lm.model.packed_lm import PackedLM
from fast_lm.model.precision import set_precision
from tests.harness import refused, run
from tests.resumable import starter


@pytest.mark.parametrize("device", ["cuda", ""])
def test_gpus_that_torch_cannot_use_are_an_error(device, model_of, pairs, tmp_path):
    old_driver = "import torch; torch.cuda.device_count = lambda: 1; torch.version.cuda = '13.0'"
    output = refused(
        "qlora_moe", model=model_of(), output_dir=tmp_path, env={"DEVICE": device}, before=old_driver, **pairs
    )
    assert "Update the NVIDIA driver to one for CUDA 13.0" in output


@pytest.mark.parametrize(
    ("kind", "capability", "given", "expected"),
    [
        (RecipeFlags, (7, 5), None, torch.float16),
        (RecipeFlags, (7, 5), "fp32", torch.float32),
        (RecipeFlags, (6, 1), None, torch.float32),
        (RecipeFlags, (8, 0), None, torch.bfloat16),
        (Flags, (7, 5), None, torch.float32),
    ],
)
def test_auto_uses_the_tensor_cores(kind, capability, given, expected):
    gpu = {"get_device_capability": lambda: capability, "is_bf16_supported": lambda **_: capability[0] >= 8}
    with mock.patch("common.ranks.on_gpu", lambda: True), mock.patch.multiple(torch.cuda, **gpu):
        assert kind(dtype=given or "auto").compute_dtype == expected


def test_a_stored_run_keeps_the_dtype_that_auto_chose(model_of, pairs, tmp_path):
    def start(has_bf16, **flags):
        cpu = f"import torch; torch.cpu.get_capabilities = lambda: dict(bf16={has_bf16})"
        return starter("zero_lora-stage0", model_of, pairs)(run, tmp_path, dtype="auto", before=cpu, **flags)

    start(True, stop_after_steps=1)
    assert "bfloat16 on cpu" in start(False).output
    assert json.loads((tmp_path / "run.json").read_text())["identity"]["dtype"] == "torch.bfloat16"


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_frozen_routers_stay_fp32_under_autocast(family, model_of):
    flags = Flags(model=str(model_of(family)), dtype="bf16")
    lm, seen = empty_model(flags), []
    for router in routers(lm).values():
        router.requires_grad_(False).register_forward_hook(lambda *call: seen.append(call))
    set_precision(lm, torch.bfloat16)
    model = PackedLM(lm, torch.bfloat16)
    load_weights(lm, flags)
    model(Batch(probe_rows(200), 1.0, torch.device("cpu")))
    router, (x,), outputs = seen[-1]
    assert model.autocasts
    torch.testing.assert_close(outputs[0], x.flatten(0, -2).float() @ router.weight.T)


def test_the_plan_counts_trainers_optimiser(model_of, pairs, tmp_path):
    def bytes_a_weight(**flags):
        plan = run("coder_sft", "--dry_run", model=model_of(), output_dir=tmp_path, **pairs, **flags).plan
        return plan["bytes_per_rank"]["optimiser"] / plan["trainable_parameters"]

    assert bytes_a_weight(plan_gpus=8) == 8 + 4 + 4  # the moments, foreach's temporary and DDP's buckets
    assert bytes_a_weight(plan_gpus=1, optim="adamw_bnb_8bit") == 2


def test_ranks_under_zero_3_share_the_quantising(model_of, pairs, tmp_path):
    spy = (
        "from fast_lm.ops.quantized import Codec; pack = Codec.pack\n"
        "Codec.pack = lambda *args: print('packing', flush=True) or pack(*args)"
    )
    counts = [
        starter("qlora_moe-zero3", model_of, pairs)(
            run, tmp_path / f"run{ranks}", ranks=ranks, cache_dir=tmp_path / str(ranks), max_steps=1, before=spy
        ).output.count("packing")
        for ranks in (1, 2)
    ]
    assert counts[0] == counts[1] > 0
