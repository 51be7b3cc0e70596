"""Our layers against the stock ones, and what they keep for backward."""

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoConfig, AutoModelForCausalLM

from common.flags import Flags
from fast_lm.model.blocks import GatedMLP, RMSNorm, make_blocks_lean
from fast_lm.model.build import empty_model
from fast_lm.model.linear import Linear, Lora
from fast_lm.model.load import load_weights
from fast_lm.model.lora import block_linears


def tiny_model(family):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, vocab_size=64, num_hidden_layers=2, pad_token_id=0, **sizes)
    return AutoModelForCausalLM.from_config(config)


def test_lean_blocks_give_the_same_gradients_and_keep_half_of_the_wide_tensors():
    results = []
    for lean in (False, True):
        model, wide = tiny_model("llama"), set()
        if lean:
            make_blocks_lean(model, checkpointing=False)

        def keep(tensor, wide=wide):
            if tensor.shape[-2:] == (7, 96):
                wide.add(tensor.data_ptr())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = model(torch.arange(7)[None], labels=torch.arange(7)[None]).loss
        loss.backward()
        results.append((len(wide), {name: weight.grad for name, weight in model.named_parameters()}))
    assert [count for count, _ in results] == [8, 4]
    torch.testing.assert_close(results[1][1], results[0][1])


@pytest.mark.parametrize(
    ("family", "replaced"),
    [("qwen3", {RMSNorm, GatedMLP}), ("gemma2", {GatedMLP}), ("phi3", {RMSNorm}), ("olmo2", {RMSNorm, GatedMLP})],
)
def test_only_modules_that_compute_like_llamas_are_replaced(family, replaced):
    model = tiny_model(family).eval()
    expected = model(torch.arange(7)[None]).logits
    make_blocks_lean(model, checkpointing=False)
    assert {type(module) for module in model.modules()} & {RMSNorm, GatedMLP} == replaced
    torch.testing.assert_close(model(torch.arange(7)[None]).logits, expected)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("kind", ["q_proj", "experts"])
def test_backward_holds_no_weight_that_zero3_wants_to_free(kind, trained, model_of):
    flags = Flags(model=str(model_of("mixtral")), dtype="fp32")
    lm = empty_model(flags)
    load_weights(lm, flags)
    module = next(module for name, module in lm.named_modules() if name.endswith(kind)).requires_grad_(trained)
    x, weights = torch.randn(5, 64, requires_grad=True), list(module.parameters())
    routing = (torch.tensor([[0, 3]] * 5), torch.rand(5, 2)) if kind == "experts" else ()
    leaves = [x, *weights] if trained else [x]
    expected = torch.autograd.grad(module(x, *routing).square().sum(), leaves)
    for weight in weights:
        weight.ds_id, weight.data = 0, weight.data.clone()
    loss = module(x, *routing).square().sum()
    gathered = [StorageWeakRef(weight.untyped_storage()) for weight in weights]
    for weight in weights:
        weight.data = weight.data.clone()  # as ZeRO-3 does: the old storage is dropped, and a new one gathered
    assert all(storage.expired() for storage in gathered)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected)


def test_layers_that_mambas_kernels_bypass_get_no_adapter(tmp_path):
    AutoConfig.for_model("mamba", hidden_size=16, num_hidden_layers=1, vocab_size=32).save_pretrained(tmp_path)
    assert block_linears(empty_model(Flags(model=str(tmp_path)))) == ["backbone.layers.0.mixer.in_proj"]


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("first_layer", [False, True])
def test_the_adapters_own_backward_equals_autograds(dropout, first_layer):
    layer = Linear(torch.nn.Linear(6, 10).requires_grad_(False))
    layer.add_lora(Lora(2, 6, dropout))
    layer.lora_A, layer.lora_B = (torch.nn.Parameter(torch.randn(shape)) for shape in ((2, 6), (10, 2)))
    x, results = torch.randn(5, 6, requires_grad=not first_layer), []

    def plain(x):
        return F.linear(x, layer.weight, layer.bias) + 3 * F.dropout(x, dropout) @ layer.lora_A.T @ layer.lora_B.T

    for function in (layer, plain):
        torch.manual_seed(0)
        loss = function(x).sin().sum() + x.square().sum()
        results.append([loss, *torch.autograd.grad(loss, [layer.lora_A, layer.lora_B] + [x] * x.requires_grad)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
