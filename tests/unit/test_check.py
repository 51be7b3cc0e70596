"""The check of the fast path against the model's own forward, and what has to follow from the config instead."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from common.errors import UserError
from common.files import read_json, write_json
from fast_lm.model.linear import Linear
from fast_lm.ops.attention import FlashAttention, RowBounds, attend
from fast_lm.ops.quantized import Quantization
from tests.decoders import adapted_model, assert_equals_stock, load_stock, loss_of, make_decoder, rows_of

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}


def with_hook(hook, *models):
    for model in models:
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: hook(output))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["llama", "mixtral", "deepseek_v3"])
def test_rounding_and_router_ties_raise_no_alarm(family, dtype, model_of):
    model = adapted_model(model_of(family), Quantization(), dtype=dtype)
    model.check()
    assert model.family.batching == "packed"


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_even_a_faint_leak_between_rows_is_found(dtype, model_of, capsys, monkeypatch):
    monkeypatch.setattr("fast_lm.ops.fallbacks.taken", [])
    model, stock = adapted_model(model_of(), dtype=dtype), load_stock(model_of())
    with_hook(lambda x: x + 1e-3 * F.pad(x, (0, 0, 1, -1)), model.lm, stock)
    model.check()
    assert model.family.batching == "padded" and "gets padded batches: with packed rows" in capsys.readouterr().out
    if dtype == "fp32":
        assert_equals_stock(model, stock, rows_of())


def test_a_model_that_depends_on_its_batch_runs_one_row_at_a_time(model_of):
    model, stock = adapted_model(model_of()), load_stock(model_of())
    with_hook(lambda x: x * (1 + len(x)) + x.cumsum(1), model.lm, stock)
    assert_equals_stock(model, stock, rows_of())
    assert model.family.batching == "single"


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(UserError, match="tokens see later ones"):
        loss_of(adapted_model(make_decoder(tmp_path, "bert", is_decoder=False)), rows_of())


def test_logits_that_the_head_cannot_follow_are_refused(model_of):
    model = adapted_model(model_of())
    model.lm.register_forward_hook(lambda module, inputs, output: setattr(output, "logits", output.logits.sin()))
    with pytest.raises(UserError, match="changes its logits"):
        model.check()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("hyperclovax", {"logits_scaling": 0.5}),  # Granite divides by a key of this name
        ("falcon_h1", {"lm_head_multiplier": 0.25}),
        ("minicpm3", {"dim_model_base": 16}),
        ("inkling_text", {"unpadded_vocab_size": 260}),
        ("gemma2", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.0}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_configs_change_is_followed(family, changes, tmp_path):
    folder = make_decoder(tmp_path, family, **changes)
    model = adapted_model(folder)
    model.family.admit_rows(37)
    assert_equals_stock(model, load_stock(folder), rows_of())
    assert (model.family.batching == "single") == (family == "phi3")


def test_long_rope_is_packed_while_rows_are_short(tmp_path):
    folder = make_decoder(tmp_path, "phi3", rope_parameters=LONGROPE, original_max_position_embeddings=37)
    model = adapted_model(folder)
    model.family.admit_rows(37)
    assert_equals_stock(model, load_stock(folder), rows_of())
    assert model.packed


@pytest.mark.parametrize(("family", "limit"), [("gpt2", 128), ("opt", 128), ("gptj", 128), ("roberta", 125)])
def test_rows_beyond_a_position_table_are_refused(family, limit, tmp_path):
    model = adapted_model(make_decoder(tmp_path, family))
    model.family.admit_rows(limit)
    assert loss_of(model, rows_of([limit])).isfinite()
    with pytest.raises(UserError, match=f"Use --max_length {limit}"):
        model.family.admit_rows(limit + 1)


def test_a_tied_config_over_a_different_head_uses_that_head(model_of, tmp_path):
    folder = shutil.copytree(model_of(), tmp_path / "model")
    write_json(folder / "config.json", read_json(folder / "config.json") | {"tie_word_embeddings": True})
    stock = load_stock(folder)
    assert stock.lm_head.weight is not stock.model.embed_tokens.weight
    assert_equals_stock(adapted_model(folder), stock, rows_of())


def test_a_quantised_layer_refuses_integers():
    with pytest.raises(TypeError, match="casts the input"):
        Linear(torch.nn.Linear(4, 4), Quantization())(torch.zeros(1, 4, dtype=torch.uint8))


class CpuFlashKernel:
    """torch's flash attention for the CPU takes and gives what CUDA's does, for one row."""

    def forward(self, *inputs):
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*map(self.batched, inputs), 0, True)
        return output[0].transpose(0, 1), lse[0]

    def backward(self, *tensors):
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(self.batched, tensors[:-1]), tensors[-1][None], 0, True
        )
        return [grad[0].transpose(0, 1) for grad in grads]

    def batched(self, tensor):
        return tensor.transpose(0, 1)[None].contiguous()


def test_sinks_in_a_flash_kernel_have_the_gradients_of_explicit_scores():
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(9, 2, 8)] * 3 + [(2,)]]
    explicit = attend(*leaves[:3], RowBounds([9], torch.device("cpu")), sinks=leaves[3])
    outputs = FlashAttention.apply(*leaves, CpuFlashKernel()), explicit
    torch.testing.assert_close(*([x, *torch.autograd.grad(x.sin().sum(), leaves)] for x in outputs))


def test_a_window_that_the_stock_model_ignores_is_ignored(model_of):
    folder = model_of(sliding_window=20)
    model = adapted_model(folder)
    assert_equals_stock(model, load_stock(folder), rows_of())
    assert model.family.batching == "packed" and max(map(len, rows_of())) > 20


def test_a_mask_with_a_rule_for_images_still_shows_its_window(tmp_path):
    folder = make_decoder(tmp_path, "gemma4", use_bidirectional_attention="vision")  # as the larger ones are published
    model = adapted_model(folder)
    assert_equals_stock(model, load_stock(folder), rows_of())
    assert model.family.batching == "packed"


def test_under_dynamic_rope_each_row_has_the_frequencies_of_its_own_length(model_of):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    folder = model_of(max_position_embeddings=16, rope_parameters=rope)
    long, short = rows_of((60, 24))
    model = adapted_model(folder)
    model.family.admit_rows(60)
    alone = loss_of(model, [short])
    loss_of(model, [long])
    assert loss_of(model, [short]) == alone
    assert_equals_stock(model, load_stock(folder), [short])
