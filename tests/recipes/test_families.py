"""This year's families through the recipes: on one and two ranks, and back into their own class."""

import functools
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from common.files import read_json
from tests import published, reference
from tests.decoders import make_decoder
from tests.harness import command, refused, run
from tests.reference import assert_same_run, assert_same_weights, chat_rows, mean_loss, with_adapter

GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
PACKED = {name: (name, {}) for name in "qwen3_5 qwen3_5_moe qwen3_next gemma3 gemma4 gpt_oss mistral3 kimi_k25".split()}
PACKED["gemma4_moe"] = ("gemma4", GEMMA4_MOE | {"attention_k_eq_v": True})
OTHERS = {name: (name, {}) for name in "nemotron_h llama4 deepseek_v32 deepseek_v4 glm_moe_dsa".split()}
SETTINGS = {"max_steps": 3, "learning_rate": 3e-3}


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    @functools.cache
    def base(name):
        family, changes = (PACKED | OTHERS).get(name, (name, {}))
        folder = make_decoder(tmp_path_factory.mktemp(name), family, **changes)
        (folder / "preprocessor_config.json").write_text('{"size": 7}')
        return folder

    return base


def in_own_class(folder):
    kind = getattr(transformers, read_json(folder / "config.json")["architectures"][0])
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval()


def quantised_as_in(adapter, model):
    """Rounds to 4 bits all that the adapter adapts, which is all that qlora_moe quantises."""
    config = read_json(adapter / "adapter_config.json")
    for name in [f"{name}.weight" for name in config["target_modules"]] + (config["target_parameters"] or []):
        owner, weight = model.get_submodule(name.rpartition(".")[0]), model.get_parameter(name).data
        weight = weight.mT if getattr(owner, "is_transposed", "Llama4" in type(owner).__name__) else weight
        for matrix in weight if weight.dim() == 3 else [weight]:
            matrix.copy_(reference.after_4_bits(matrix.contiguous()))
    return model


def assert_base_folder_but_for_weights(result, base):
    assert read_json(result / "config.json") == read_json(base / "config.json")
    assert set(load_file(result / "model.safetensors")) == set(load_file(base / "model.safetensors"))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "preprocessor_config.json"):
        assert (result / name).read_bytes() == (base / name).read_bytes()


@pytest.mark.parametrize("name", PACKED | OTHERS)
def test_4_bits_on_one_and_two_ranks_reload_and_merge(name, base_of, pairs, tmp_path):
    base, held_out = base_of(name), chat_rows(pairs["eval_data"])
    flags = {"model": base, "lora_r": 4, **pairs, **SETTINGS}
    alone = run("qlora_moe", output_dir=tmp_path / "1", **flags)
    has_experts = any(".experts." in key for key in load_file(alone.final / "adapter_model.safetensors"))
    split = run("qlora_moe", output_dir=tmp_path / "2", ranks=2, ep_size=2 if has_experts else 1, **flags)
    assert_same_run(split, alone)
    assert split.plan["batching"] == ("packed" if name in PACKED else "padded")
    adapted = list(reference.final_tensors(split))
    assert not [key for key in adapted if re.search("vision|visual|indexer|projector", key)]
    assert any("linear_attn.out_proj" in key for key in adapted) == name.startswith("qwen3")
    loss = mean_loss(with_adapter(quantised_as_in(split.final, in_own_class(base)), split.final), held_out)
    assert loss.item() == pytest.approx(split.series("eval/loss")[-1], rel=1e-4)

    # A random model's update may not carry over from its 4 bits to the original weights.
    command("merge", split.folder, "--dtype", "fp32", "--accept", "lossy_export")
    expected = mean_loss(with_adapter(in_own_class(base), split.final), held_out)
    torch.testing.assert_close(mean_loss(in_own_class(split.folder / "merged"), held_out), expected, rtol=1e-4, atol=0)
    assert_base_folder_but_for_weights(split.folder / "merged", base)


@pytest.mark.parametrize(
    ("name", "recipe", "flags"),
    [
        ("qwen3_5_moe", "zero_lora", {"zero_stage": 3}),
        ("gpt_oss", "zero_lora", {"zero_stage": 3, "lora_dim": 4, "lora_alpha": 8}),
        ("gemma4", "coder_sft", {"gradient_checkpointing": True}),
        ("gemma4_moe", "lit_lora_pretrain", {"use_lora": False, "warmup_steps": 0}),
        ("glm_moe_dsa", "coder_sft", {}),
        ("stablelm", "zero_lora", {"zero_stage": 3}),  # its packed forward fails half way
        ("stablelm", "lit_lora_pretrain", {"use_lora": False, "warmup_steps": 0}),
        ("llama4", "zero_lora", {"zero_stage": 2, "lora_dim": 4, "lora_alpha": 8, "lora_module_name": "feed_forward"}),
    ],
    ids=str,
)
def test_whole_results_under_the_other_engines(name, recipe, flags, base_of, pairs, tmp_path):
    result = run(recipe, model=base_of(name), output_dir=tmp_path, ranks=2, **pairs, **SETTINGS, **flags)
    before, *_, after = result.series("eval/loss")
    for folder, reported in ((base_of(name), before), (result.final, after)):
        assert mean_loss(in_own_class(folder), chat_rows(pairs["eval_data"])).item() == pytest.approx(
            reported, rel=1e-4
        )
    assert_base_folder_but_for_weights(result.final, base_of(name))


@pytest.mark.parametrize("flags", [{"ranks": 2, "ep_size": 2}, {"ranks": 2, "deepspeed": "zero3.json"}], ids=str)
def test_published_codes_under_expert_parallelism_and_zero3(flags, base_of, pairs, tmp_path):
    folder, twin = published.publish_gpt_oss(base_of("gpt_oss"), tmp_path)
    alone = run("qlora_moe", model=folder, output_dir=tmp_path / "alone", **pairs, **SETTINGS)
    assert_same_run(run("qlora_moe", model=folder, output_dir=tmp_path / "run", **pairs, **SETTINGS, **flags), alone)
    command("merge", alone.folder, "--dtype", "fp32")
    held_out = chat_rows(pairs["eval_data"])
    expected = mean_loss(with_adapter(in_own_class(twin), alone.final), held_out)
    torch.testing.assert_close(mean_loss(in_own_class(alone.folder / "merged"), held_out), expected)


def on_each_mlp(rank, change):
    """Code that gives the model a quirk which nothing describes."""
    return f"""
import os, torch
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock as Block
forward = Block.forward
def changed(self, x):
    x = forward(self, x)
    return {change} if os.environ.get('RANK', '0') in {rank!r} else x
Block.forward = changed
"""


@pytest.mark.parametrize(("recipe", "flags"), [("qlora_moe", {}), ("zero_lora", {"zero_stage": 3})])
def test_ranks_with_unequal_rows_run_one_row_at_a_time_in_step(recipe, flags, model_of, pairs, tmp_path):
    flags = flags | pairs | SETTINGS | {"model": model_of("mixtral"), "micro_batch_size": 4}
    flags |= {"before": on_each_mlp("01", "x * len(x) + 0.1 * x.cumsum(1)"), "global_batch_size": 5}
    split = run(recipe, output_dir=tmp_path / "split", ranks=2, ep_size=2 if recipe == "qlora_moe" else None, **flags)
    assert split.plan["batching"] == "single"
    assert_same_run(split, run(recipe, output_dir=tmp_path / "alone", **flags | {"micro_batch_size": 1}))


def test_all_ranks_follow_the_one_that_finds_a_difference(model_of, pairs, tmp_path):
    before = on_each_mlp("1", "x + 1e-9 * x.cumsum(1)")
    result = run(
        "qlora_moe", model=model_of("mixtral"), output_dir=tmp_path, ranks=2, before=before, **pairs, **SETTINGS
    )
    assert result.plan["batching"] == "padded" and "one row reaches into another" in result.output


@pytest.mark.parametrize(("recipe", "flags"), [("coder_sft", {"use_lora": True, "lora_dropout": 0}), ("qlora_moe", {})])
def test_a_trained_weight_without_a_gradient_breaks_no_engine(recipe, flags, pairs, tmp_path):
    base = make_decoder(tmp_path / "base", "bart")  # its cross-attention never runs
    alone, split = (
        run(recipe, model=base, output_dir=tmp_path / str(n), ranks=n, **pairs, **SETTINGS, **flags) for n in (1, 2)
    )
    assert_same_run(split, alone)
    assert "get no gradient" in split.output


def test_every_config_gives_a_plan(shared, tmp_path):
    for path in sorted(shared.glob("configs/*.json")):
        if not path.name.startswith("eagle3"):
            plan = plan_of(path, tmp_path, 24)
            assert plan["parameters"] > 7e9 and plan["bytes_per_rank"]["activations"] > 0, path.name
            assert plan["fits"] or path.stem != "gpt-oss-20b"


def plan_of(config, folder, gib, gpus=1):
    shutil.copyfile(config, folder / "config.json")
    return run(
        "qlora_moe", "--dry_run", model=folder, plan_gpus=gpus, gpu_memory_gb=gib, output_dir=folder / "plan"
    ).plan


def test_a_run_resumes_on_the_commit_that_it_began_with(model_of, pairs, tmp_path):
    repository = tmp_path / "hub" / "models--org--base"
    for commit, folder in (("a" * 40, model_of()), ("b" * 40, model_of(initializer_range=0.05))):
        shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    (repository / "refs" / "other").write_text("b" * 40)
    offline = f"from huggingface_hub import constants as c; c.HF_HUB_OFFLINE = True; c.HF_HUB_CACHE = '{tmp_path}/hub'"
    flags = {"model": "org/base", "before": offline, **pairs, **SETTINGS}
    unbroken = run("qlora_moe", output_dir=tmp_path / "unbroken", **flags)
    run("qlora_moe", output_dir=tmp_path / "run", stop_after_steps=1, **flags)
    other = run("qlora_moe", output_dir=tmp_path / "other", revision="other", **flags)
    assert read_json(other.folder / "run.json")["model_commit"] == "b" * 40
    (repository / "refs" / "main").write_text("b" * 40)
    assert_same_weights(run("qlora_moe", output_dir=tmp_path / "run", **flags), unbroken, exact=True)
    assert "revision: was None" in refused("qlora_moe", output_dir=tmp_path / "run", revision="other", **flags)
