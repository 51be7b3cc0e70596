import json
import shutil

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from tests import reference
from tests.decoders import make_decoder
from tests.harness import command, refused, run
from tests.reference import BF16, assert_same_run, assert_same_weights, chat_rows, stock_model, with_adapter
from tests.tiny import FAMILIES, make_fp8, make_pairs, write_jsonl

STEPS, RATE = 4, 3e-3


@pytest.fixture(scope="module")
def train(model_of, pairs, tmp_path_factory):
    def train(family="deepseek_v3", launch=run, **flags):
        defaults = {"model": model_of(family), "output_dir": tmp_path_factory.mktemp("run"), **pairs}
        return launch("qlora_moe", **defaults | {"max_steps": STEPS, "learning_rate": RATE, "lora_r": 4} | flags)

    return train


@pytest.fixture(scope="module")
def baseline(train):
    return train()


@pytest.mark.parametrize("family", FAMILIES)
def test_equals_stock_peft_on_the_dequantised_model(family, train, model_of, pairs):
    start, result = train(family, learning_rate=0, max_steps=1), train(family)
    model = with_adapter(stock_model(model_of(family), bits=4), start.final)
    held_out, steps = chat_rows(pairs["eval_data"]), reference.steps_of(chat_rows(pairs["data"]), STEPS, seed=42)

    # After one step from zero, Adam's first moment is a tenth of the clipped gradient.
    reference.mean_loss(model, steps[0]).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    moments = load_file(start.folder / "checkpoint-1" / "rank0-0.safetensors")
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            path = name.removeprefix("base_model.model.").removesuffix(".lora_B.default.weight")
            if "experts" in path.split("."):
                matrix = "gate_up_proj" if path.endswith("base_layer") else "down_proj"
                ours = (
                    moments[f"{path.removesuffix('.base_layer')}.{matrix}_lora_B/exp_avg"].permute(1, 2, 0).flatten(1)
                )
            else:
                ours = moments[f"{path}.lora_B/exp_avg"]
            torch.testing.assert_close(10 * ours, weight.grad, rtol=1e-3, atol=1e-6)
    model.zero_grad()

    assert_same_run(result, reference.train(model, steps, held_out, [RATE] * STEPS, weight_decay=0.01))
    assert_same_weights(result, get_peft_model_state_dict(model))
    adapted = list(reference.final_tensors(result))
    assert any(".experts." in key for key in adapted) == (family != "llama")
    assert not any(".gate." in key or "router" in key for key in adapted)
    unquantised = with_adapter(stock_model(model_of(family)), result.final)
    assert reference.mean_loss(unquantised, held_out).item() == pytest.approx(result.series("eval/loss")[-1], rel=0.03)


@pytest.mark.parametrize(
    "flags",
    [
        {"micro_batch_size": 1, "gradient_checkpointing": False},
        {"micro_batch_size": 3},
        {"ranks": 2, "ep_size": 1},
        {"ranks": 2, "ep_size": 2, "micro_batch_size": 1},
        {"ranks": 4, "ep_size": 4},  # more ranks than held-out rows, and than rows in an epoch's last step
        {"ranks": 4, "ep_size": 2, "gradient_checkpointing": False},
        {"ranks": 2, "deepspeed": "ds_configs/zero3_offload.json", "micro_batch_size": 1},
        {"deepspeed": "ds_configs/zero0.json"},
    ],
    ids=str,
)
def test_how_a_step_is_split_does_not_change_it(flags, train, baseline):
    result = train(**flags)
    assert_same_run(result, baseline)
    assert_same_weights(result, baseline)


@pytest.mark.parametrize(
    "flags",
    [
        {"dtype": "bf16"},
        {"dtype": "bf16", "ranks": 2, "ep_size": 2},
        {"dtype": "fp16", "ranks": 2, "ep_size": 2},
        {"dtype": "bf16", "ranks": 2, "deepspeed": "zero3_offload.json"},
    ],
    ids=str,
)
def test_half_precision_stays_close(flags, train, baseline):
    result = train(**flags)
    assert_same_run(result, baseline, BF16)
    masters = reference.final_tensors(result).values()
    assert any(not torch.equal(tensor, tensor.bfloat16().float()) for tensor in masters)


def test_a_rank_that_receives_no_tokens(train, model_of, tmp_path):
    folder = shutil.copytree(model_of("deepseek_v3"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for key in tensors:
        if key.endswith("e_score_correction_bias"):
            tensors[key][:4] += 100
    save_file(tensors, folder / "model.safetensors")
    alone, split = train(model=folder), train(model=folder, ranks=2, ep_size=2)
    assert_same_run(split, alone)
    assert_same_weights(split, alone)
    moved = reference.final_tensors(split)["base_model.model.model.layers.1.mlp.experts.lora_B.weight"].view(64, -1, 8)
    assert moved[..., :4].any() and not moved[..., 4:].any()


def test_resumes_at_another_ep_size(train, baseline):
    folder = train(ranks=4, ep_size=4, stop_after_steps=1).folder
    train(ranks=2, deepspeed="zero3_offload.json", stop_after_steps=2, output_dir=folder)
    train(ranks=4, ep_size=2, stop_after_steps=3, output_dir=folder)
    result = train(output_dir=folder)
    assert_same_run(result, baseline)
    assert_same_weights(result, baseline)


def test_balance_loss_is_the_stock_one_for_each_row(train, model_of, pairs):
    result = train("mixtral", router_aux_loss_coef=0.5, micro_batch_size=3)
    assert_same_run(train("mixtral", router_aux_loss_coef=0.5, ranks=2, ep_size=2, micro_batch_size=1), result)
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    model, total, count = stock_model(model_of("mixtral"), bits=4), 0, 0
    for ids, labels in reference.steps_of(chat_rows(pairs["data"]), 1, seed=42)[0]:
        layers = model(input_ids=torch.tensor([ids]), output_router_logits=True).router_logits
        trained = sum(label != -100 for label in labels)
        # transformers' loss is top-k, not 1, at an even load.
        total += trained * sum(load_balancing_loss_func((logits,), 8, 2).item() / 2 for logits in layers) / len(layers)
        count += trained
    assert result.series("train/router_aux_loss")[0] == pytest.approx(total / count, rel=1e-4)
    assert result.series("train/grad_norm") != pytest.approx(train("mixtral").series("train/grad_norm"), rel=1e-3)


def test_balance_loss_takes_a_routers_probabilities_as_they_are_and_refuses_what_it_cannot_read(pairs, tmp_path):
    sizes = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
    folder = make_decoder(tmp_path / "gemma", "gemma4_text", **sizes)
    flags = {"router_aux_loss_coef": 0.5, "max_steps": 1, **pairs}
    result = run("qlora_moe", model=folder, output_dir=tmp_path / "run", **flags)

    model, by_layer, total, count = stock_model(folder, bits=4), [], 0, 0
    for layer in model.model.layers:
        layer.router.register_forward_hook(lambda module, inputs, outputs: by_layer.append(outputs))
    for ids, labels in reference.steps_of(chat_rows(pairs["data"]), 1, seed=42)[0]:
        by_layer.clear()
        model(input_ids=torch.tensor([ids]))
        trained = sum(label != -100 for label in labels)
        for probabilities, _, chosen in by_layer:
            shares = chosen.flatten().bincount(minlength=8) / chosen.numel()
            total += trained * 8 * (shares @ probabilities.mean(0)).item() / len(by_layer)
        count += trained
    assert result.series("train/router_aux_loss")[0] == pytest.approx(total / count, rel=1e-4)

    other = make_decoder(tmp_path / "llama", "llama4_text")
    assert "Remove --router_aux_loss_coef" in refused("qlora_moe", model=other, output_dir=tmp_path / "no", **flags)


def test_without_expert_adapters_peft_adds_none(train, model_of):
    result = train(lora_experts=False)
    assert len(json.loads((result.final / "adapter_config.json").read_text())["target_modules"]) >= 20
    with_adapter(stock_model(model_of("deepseek_v3")), result.final)
    assert not any(".experts." in key for key in reference.final_tensors(result))


def test_weights_are_counted_in_bytes(baseline):
    from common.flags import Flags
    from fast_lm.model.build import empty_model
    from fast_lm.model.load import load_weights
    from fast_lm.model.precision import set_precision
    from fast_lm.ops.quantized import Quantization

    flags = Flags(model=json.loads((baseline.folder / "run.json").read_text())["settings"]["model"], dtype="fp32")
    model = empty_model(flags, Quantization()).requires_grad_(False)
    set_precision(model, torch.float32)
    load_weights(model, flags)
    assert (
        sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])
        == baseline.plan["base_weight_bytes_per_rank"]
    )
    stock = stock_model(flags.model)
    assert baseline.plan["parameters"] == stock.num_parameters()
    for name, weight in model.named_parameters():
        if ".experts." in name:
            assert 4 < 8 * weight.nbytes / stock.get_parameter(name).numel() < 4.3


def test_the_grouped_products_of_cuda_equal_the_loop(train, baseline):
    for elements in (3 * 64 * 64, 2**28):  # three experts at a time; all at once
        assert_same_run(
            train(before=f"import fast_lm.model.experts as e; e.CHUNK_ELEMENTS['cpu'] = {elements}"), baseline
        )


@pytest.fixture(scope="module")
def fp8(model_of, tmp_path_factory):
    folders = tmp_path_factory.mktemp("fp8"), tmp_path_factory.mktemp("twin")
    make_fp8(model_of("deepseek_v3"), *folders)  # 40 and 48 rows in blocks of 32; both divide by their 2 scales
    return folders


def test_fp8_trains_exactly_like_its_twin_and_merges(train, fp8, tmp_path):
    result, twin = (train(model=folder, cache_dir=tmp_path / "cache", ranks=2, ep_size=2) for folder in fp8)
    assert result.series("train/loss") == twin.series("train/loss")
    assert_same_weights(result, twin, exact=True)
    assert "model.layers.3." in result.output
    unquantisable = "import fast_lm.ops.quantized as q; q.Codec.pack = None"
    assert_same_run(train(model=fp8[0], cache_dir=tmp_path / "cache", before=unquantisable), result)

    ids = torch.arange(5, 45)[None]
    expected = with_adapter(stock_model(fp8[1]), result.final)(input_ids=ids).logits
    command("merge", result.folder, "--dtype", "fp32")
    torch.testing.assert_close(stock_model(result.folder / "merged")(input_ids=ids).logits, expected, atol=1e-4, rtol=0)
    assert (stock_model(fp8[1])(input_ids=ids).logits - expected).abs().max() > 0.1

    command("merge", result.folder, "--output_dir", tmp_path / "bf16", "--dtype", "bf16")
    merged, base = load_file(tmp_path / "bf16" / "model.safetensors"), load_file(fp8[1] / "model.safetensors")
    assert set(merged) == set(base)
    assert torch.equal(merged["model.layers.3.eh_proj.weight"], base["model.layers.3.eh_proj.weight"].bfloat16())
    assert merged["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32

    adapter = load_file(result.final / "adapter_model.safetensors")
    adapter["base_model.model.model.layers.9.self_attn.o_proj.lora_A.weight"] = torch.ones(4, 64)
    save_file(adapter, result.final / "adapter_model.safetensors")
    assert "layers.9" in command("merge", result.folder, "--output_dir", tmp_path / "unused", expect=2)
    assert not (tmp_path / "unused").exists()


def test_other_recipes_read_fp8_too(fp8, pairs, tmp_path):
    result, twin = (
        run("zero_lora", model=folder, output_dir=tmp_path / folder.name, max_steps=1, **pairs) for folder in fp8
    )
    assert_same_weights(result, twin, exact=True)


def test_fp8_without_a_scale_is_refused(train, fp8, tmp_path):
    folder = shutil.copytree(fp8[0], tmp_path / "model")
    scales = load_file(folder / "model-00002-of-00002.safetensors")
    del scales["model.layers.1.mlp.experts.5.up_proj.weight_scale_inv"]
    save_file(scales, folder / "model-00002-of-00002.safetensors")
    assert "experts.5.up_proj.weight" in train(model=folder, launch=refused)


def test_plan_for_deepseek_v3(shared, tmp_path):
    shutil.copy(shared / "configs" / "DeepSeek-V3.json", tmp_path / "config.json")
    eight, four = (
        run("qlora_moe", "--dry_run", model=tmp_path, plan_gpus=gpus, gpu_memory_gb=80, output_dir=tmp_path / str(gpus))
        for gpus in (8, 4)
    )
    assert eight.plan["parameters"] == 671_026_404_352
    assert eight.plan["base_weight_bytes_per_rank"] / 2**30 == pytest.approx(50.4, rel=0.02)
    assert eight.plan["fits"] and eight.plan["chosen"]["ep_size"] == 8
    assert "offload_weights" not in eight.plan["chosen"]
    assert four.plan["fits"] and four.plan["chosen"]["offload_weights"]


def test_plain_format(train, tmp_path):
    data = write_jsonl(tmp_path / "one.jsonl", make_pairs(1))
    result, row = train(data=data, prompt_format="plain", dry_run=True), make_pairs(1)[0]
    assert f"<s>User: {row['prompt']}\nAssistant:[[ {row['response']}<|im_end|>]]" in result.output


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"model": "/no/such/model"}, "No model folder at /no/such/model"),
        ({"data": "no-such.jsonl"}, "No data at no-such.jsonl"),
        ({"lora_rnak": 4}, "Did you mean --lora_r?"),
        ({"lora_targets": "o_proj,k_proj"}, "'k_proj' matches no module"),
        ({"lora_targets": "gate"}, "'gate' matches no module"),
        ({"ep_size": 3}, "Use --ep_size 1"),
        ({"lora_r": 0}, "--lora_r is 0"),
        ({"max_length": 8}, "Raise --max_length"),
    ],
    ids=str,
)
def test_mistakes_exit_2_with_the_fix(flags, words, train):
    assert words in train(launch=refused, **flags)


def test_an_unsupported_expert_layout_is_refused_by_name(train, model_of):
    folder = model_of("jetmoe", num_local_experts=4, num_experts_per_tok=2, kv_channels=16)
    assert "JetMoeParallelExperts" in train(model=folder, launch=refused)
