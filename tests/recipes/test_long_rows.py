"""The flags for long rows change no result, and a run chooses those that it needs."""

import shutil
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig

from fast_lm.ops.attention import RowBounds, attend
from fast_lm.plan.gpus import gpu_named
from tests.decoders import make_decoder
from tests.harness import command, refused, run
from tests.reference import assert_same_run, chat_rows, mean_loss, stock_model

SETTINGS = {"max_steps": 3, "learning_rate": 3e-3}
TILED = {"sp_size": 2, "mlp_tiles": 3, "offload_activations": True}
DELTA_HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss", "qwen3_5_text"])
def test_four_ranks_that_share_their_rows_equal_one_plain_rank(family, model_of, pairs, tmp_path):
    changes = DELTA_HEADS if "qwen" in family else {}
    base = model_of(family) if family in ("llama", "mixtral") else make_decoder(tmp_path / "base", family, **changes)
    flags = {"model": base, **pairs, **SETTINGS, "router_aux_loss_coef": 0.1 if family == "mixtral" else None}
    plain = run("qlora_moe", output_dir=tmp_path / "plain", **flags)
    flags["output_dir"] = tmp_path / "run"
    experts = {"ranks": 4, "ep_size": 4 if family == "mixtral" else None}
    run("qlora_moe", stop_after_steps=1, sp_size=4, **experts, **flags)
    run("qlora_moe", stop_after_steps=2, offload_blocks=1, recompute_blocks=1, **flags)
    assert_same_run(run("qlora_moe", **TILED, **experts, **flags), plain)


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("coder_sft", {}),
        ("zero_lora", {"zero_stage": 3}),
        ("lit_lora_pretrain", {"warmup_steps": 0, "lora_dropout": 0}),
    ],
)
def test_they_work_under_each_engine(recipe, flags, model_of, pairs, tmp_path):
    flags = {"model": model_of("qwen3_moe"), **pairs, **SETTINGS, **flags}
    plain = run(recipe, output_dir=tmp_path / "plain", **flags)
    assert_same_run(run(recipe, output_dir=tmp_path / "run", ranks=2, **TILED, **flags), plain)


FLASH_ON_THE_CPU = """
import torch, fast_lm.ops.attention as module
class Kernel:
    def __init__(self, bounds, scale, window):
        self.attend = lambda *x: torch.cat([
            module._attend_row(*row, scale, window, None, 0, None) for row in zip(*(y.split(bounds.lengths) for y in x))
        ])
    def forward(self, *inputs):
        print("attention runs", flush=True)
        return self.attend(*inputs), torch.zeros(1)
    def backward(self, grad, query, key, value, output, lse):
        inputs = [x.detach().requires_grad_() for x in (query, key, value)]
        with torch.enable_grad():
            torch.testing.assert_close(output, again := self.attend(*inputs))
        return torch.autograd.grad(again, inputs, grad)
module.VarlenKernel, module._has_varlen_kernel = Kernel, lambda query: True
"""


def test_attention_is_kept_through_recomputation(model_of, pairs, tmp_path):
    flags = {"model": model_of("mixtral"), **pairs, **SETTINGS, "before": FLASH_ON_THE_CPU, "ranks": 2, "ep_size": 2}
    plain = run("qlora_moe", output_dir=tmp_path / "plain", **flags)
    kept = run("qlora_moe", output_dir=tmp_path / "kept", keep_attention=True, **flags)
    assert_same_run(kept, plain)
    assert kept.output.count("attention runs") == plain.output.count("attention runs")

    flags["output_dir"] = tmp_path / "resumed"
    run("qlora_moe", stop_after_steps=1, keep_attention=True, offload_activations=True, recompute_blocks=1, **flags)
    run("qlora_moe", stop_after_steps=2, gradient_checkpointing=True, offload_weights=True, **flags)
    assert_same_run(run("qlora_moe", **flags), plain)


def test_a_loss_on_logits_and_its_metrics_are_shared_too(model_of, pairs, tmp_path):
    command("new", "qlora_moe", tmp_path / "mine", edit="distill")
    flags = {"model": model_of(), **pairs, **SETTINGS}
    plain = run(tmp_path / "mine.py", output_dir=tmp_path / "plain", **flags)
    shared = run(tmp_path / "mine.py", output_dir=tmp_path / "run", ranks=2, sp_size=2, **flags)
    assert_same_run(shared, plain)
    assert shared.series("train/kl") == pytest.approx(plain.series("train/kl"), rel=1e-3, abs=1e-6)
    assert "must divide the 1 ranks" in refused(tmp_path / "mine.py", sp_size=2, cwd=tmp_path, **flags)


class Peak(TorchDispatchMode):
    """The most bytes that the operations' results hold at once."""

    def __init__(self):
        super().__init__()
        self.held, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for x in result if isinstance(result, tuple) else [result]:
            if isinstance(x, torch.Tensor) and (storage := x.untyped_storage())._cdata not in self.held:
                self.held[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.held.pop, storage._cdata)
        self.peak = max(self.peak, sum(self.held.values()))
        return result


@pytest.mark.parametrize("option", [{"window": 700}, {"softcap": 5.0}, {"sinks": torch.tensor([0.5])}])
def test_attention_in_blocks_is_exact_and_its_memory_is_linear(option, monkeypatch):
    def gradient(length):
        x = torch.randn(length, 1, 8, generator=torch.manual_seed(0), requires_grad=True)
        with Peak() as memory:
            attend(x, x.sin(), x.cos(), RowBounds([length], x.device), **option).square().sum().backward()
        return x.grad, memory.peak

    assert gradient(16384)[1] <= 2.2 * gradient(8192)[1]
    in_blocks = gradient(1300)[0]
    monkeypatch.setattr("fast_lm.ops.attention.QUERIES_IN_A_BLOCK", 1300)
    torch.testing.assert_close(in_blocks, gradient(1300)[0], atol=1e-4, rtol=1e-4)


def test_rope_scaling_trains_as_the_stock_model_and_reaches_the_result(model_of, pairs, tmp_path):
    flags = {"model": model_of(), "output_dir": tmp_path, **pairs, **SETTINGS}
    result = run("coder_sft", rope_scaling='{"rope_type": "yarn", "factor": 4}', **flags)
    config = AutoConfig.from_pretrained(result.final)
    assert (config.rope_parameters["rope_type"], config.max_position_embeddings) == ("yarn", 2048)
    loss = mean_loss(stock_model(result.final), chat_rows(pairs["eval_data"])).item()
    assert loss == pytest.approx(result.series("eval/loss")[-1], rel=1e-4)
    assert "--rope_scaling cannot be used" in refused("coder_sft", rope_scaling='{"rope_type": "yearn"}', **flags)


@pytest.fixture
def plan_of(shared, tmp_path):
    def plan_of(model, length, gib=80, gpus=1, **flags):
        shutil.copyfile(shared / "configs" / f"{model}.json", tmp_path / "config.json")
        hardware = {"gpu_memory_gb": gib, "plan_gpus": gpus, "output_dir": tmp_path / "run"}
        return run("qlora_moe", "--dry_run", model=tmp_path, max_length=length, **hardware, **flags)

    return plan_of


@pytest.mark.parametrize(
    ("model", "lengths"),
    [
        ("Llama-3.1-8B", (131_072, 600_000, 4_000_000)),
        ("Qwen3-30B-A3B", (65_536, 500_000, 3_000_000)),
        ("gpt-oss-20b", (131_072, 540_000, 3_000_000)),
    ],
)
def test_the_longest_rows_fit_with_only_the_hardware_given(model, lengths, plan_of):
    for length, hardware in zip(lengths, ((24, 1), (80, 1), (80, 8)), strict=True):
        result = plan_of(model, length, *hardware)
        if model == "Qwen3-30B-A3B" and hardware == (24, 1) and not result.plan["fits"]:
            name, value = result.output.partition("It fits with: --")[2].split()[:2]
            result = plan_of(model, length, *hardware, **{name: value})
        assert result.plan["fits"] and "To fit in memory, this run takes --" in result.output, result.output
        assert result.plan["chosen"]["offload_activations"] and ("sp_size" in result.plan["chosen"]) == (
            hardware[1] > 1
        )


def test_deepseek_v3_fits_one_card_if_the_host_has_room(plan_of):
    plan = plan_of("DeepSeek-V3", 1024, host_memory_gb=512, lora_experts=False).plan
    assert plan["fits"] and plan["chosen"]["offload_weights"]
    assert not plan_of("DeepSeek-V3", 1024, host_memory_gb=256, lora_experts=False, lora_r=4).plan["fits"]


def test_a_given_flag_is_only_advised_and_else_the_longest_row_is_named(plan_of):
    result = plan_of("Llama-3.1-8B", 400_000, offload_activations=False)
    assert not result.plan["chosen"] and "It fits with: --offload_activations true" in result.output
    longest = int(plan_of("Llama-3.1-8B", 10**6, 24).output.partition("It fits with: --max_length ")[2].split()[0])
    assert longest > 131_072 and plan_of("Llama-3.1-8B", longest, 24).plan["fits"]


def test_a_run_takes_only_the_savers_that_it_needs(plan_of):
    assert plan_of("Qwen3-30B-A3B", 1024, 80, 8, global_batch_size=32).plan["chosen"] == {}
    plan = plan_of("Qwen3-30B-A3B", 1024, 24, lora_expert_r=16).plan
    assert 0 < plan["chosen"]["offload_blocks"] < 48
    assert plan["peak_bytes_per_rank"] <= 0.9 * 24 * 2**30
    assert (
        plan["step_seconds"]
        < plan_of("Qwen3-30B-A3B", 1024, 24, lora_expert_r=16, offload_blocks=48).plan["step_seconds"]
    )
    assert "recompute_blocks" not in plan_of("Llama-3.1-8B", 1024, gradient_checkpointing=True).plan["chosen"]


def test_a_card_by_its_name():
    names = {"NVIDIA A100-SXM4-80GB": "A100 80GB", "NVIDIA H100 80GB HBM3": "H100", "NVIDIA H100 PCIe": "H100 PCIe"}
    names |= {"NVIDIA L40S": "L40S", "NVIDIA L4": "L4", "Tesla T4": "T4", "5090": "RTX 5090"}
    assert {name: gpu_named(name).name for name in names} == names
    assert gpu_named("NVIDIA RTX A1000") is None


def test_eager_attention_is_planned_as_quadratic(plan_of):
    assert not plan_of("DeepSeek-V4-Flash", 32_768, 80, 8, lora_experts=False, optim="adamw_8bit", lora_r=4).plan[
        "fits"
    ]


@pytest.mark.parametrize("recipe", ["coder_sft", "zero_lora", "lit_lora_pretrain", "eagle_draft"])
def test_on_a_gpu_a_micro_batch_is_as_full_as_fits_and_the_hours_are_estimated(recipe, model_of, pairs, tmp_path):
    flags = pairs | {"global_batch_size": 20, "model": model_of(num_hidden_layers=8), "output_dir": tmp_path}
    result = run(recipe, "--dry_run", gpu_memory_gb=80, **flags)
    assert result.plan["micro_batch_size"] == 20 and result.plan["hours"] > 0
    assert "An estimate for 1 x H100" in result.output and "A larger --global_batch_size would help" in result.output
