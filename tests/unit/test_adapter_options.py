"""fast_lm carries out peft's LoraConfig as peft does, and refuses what it lacks."""

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import BitsAndBytesConfig

from common import UserError
from fast_lm import FastLM, add_adapters, empty_model
from fast_lm.model.lora import adaptable
from tests.reference import stock_model
from tests.tiny import tuning_flags

ATTENTION = ["q_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture
def adapted(model_of):
    def adapted(config, family="llama"):
        flags = tuning_flags(model=str(model_of(family, num_hidden_layers=3)), dtype="fp32")
        lm = empty_model(flags)
        add_adapters(lm, flags, config)
        return FastLM(lm, flags)

    return adapted


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "exclude_modules": ["k_proj", "layers.1.mlp.up_proj"]},
        {"target_modules": r".*\.[02]\.mlp\..*_proj", "exclude_modules": ".*down_proj"},
        {"target_modules": ATTENTION, "layers_to_transform": [0, 2], "use_rslora": True},
        {"target_modules": ATTENTION, "layers_to_transform": 1, "layers_pattern": "layers"},
        {"target_modules": ATTENTION, "rank_pattern": {"q_proj": 2, r"1\.self_attn\.v_proj": 3}},
        {"target_modules": ATTENTION, "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 1, "o_proj": 5}},
    ],
    ids=str,
)
def test_the_same_modules_get_the_same_ranks_and_scales_as_in_peft(options, adapted, model_of):
    ours = adaptable(adapted(LoraConfig(r=4, lora_alpha=6, **options)).lm)
    stock = stock_model(model_of("llama", num_hidden_layers=3))
    modules = get_peft_model(stock, LoraConfig(r=4, lora_alpha=6, **options)).base_model.model.named_modules()
    expected = {name: (x.r["default"], x.scaling["default"]) for name, x in modules if hasattr(x, "lora_A")}
    assert expected and {name: (x.lora.rank, x.lora.scale) for name, x in ours.items() if x.lora} == expected


def test_experts_are_named_as_parameters_too(adapted):
    config = LoraConfig(target_parameters=EXPERTS, rank_pattern={r"1\.mlp\.experts\..*": 2}, layers_to_transform=[0, 1])
    ranks = {name: x.lora.rank for name, x in adaptable(adapted(config, "mixtral").lm).items() if x.lora}
    assert ranks == {"model.layers.0.mlp.experts": 8, "model.layers.1.mlp.experts": 2}


@pytest.mark.parametrize("start", [True, "gaussian"])
def test_new_adapters_are_drawn_as_in_peft(start, adapted, model_of):
    def config():
        return LoraConfig(r=16, target_modules="all-linear", init_lora_weights=start)

    model = adapted(config())
    model.load_weights()
    stock = get_peft_model(stock_model(model_of("llama", num_hidden_layers=3)), config())
    ours, theirs = (
        torch.cat([x.detach().flatten() for name, x in each.named_parameters() if "lora_A" in name])
        for each in (model, stock)
    )
    levels = torch.tensor([0.6, 0.75, 0.9, 0.99])
    torch.testing.assert_close(ours.abs().quantile(levels), theirs.abs().quantile(levels), rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (LoraConfig(target_modules=ATTENTION, use_dora=True), "use_dora=True.*--edit stock"),
        (LoraConfig(target_modules=ATTENTION, bias="all"), "bias='all'.*--edit stock"),
        (LoraConfig(target_modules=ATTENTION, init_lora_weights="pissa"), "pissa.*--edit stock"),
        (LoraConfig(target_parameters=EXPERTS[:1]), "both matrices.*--edit stock"),
        (LoraConfig(target_parameters=EXPERTS, rank_pattern={"down_proj": 2}), "apart.*--edit stock"),
        (IA3Config(target_modules=ATTENTION), "IA3Config.*--edit stock"),
        (LoraConfig(target_modules=ATTENTION, rank_pattern={"k_proj": 2}), "'k_proj' decides nothing"),
        (LoraConfig(target_modules=ATTENTION, exclude_modules=["k_proj"]), "matches none"),
        (LoraConfig(target_modules=ATTENTION, layers_to_transform=[9]), "No module is left"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_takes_effect_or_is_refused(config, words, adapted):
    with pytest.raises(UserError, match=words):
        adapted(config, "mixtral")


@pytest.mark.parametrize(
    "options", [{"llm_int8_skip_modules": ["o_proj"]}, {"bnb_4bit_compute_dtype": torch.float16}], ids=str
)
def test_a_quantisation_that_we_lack_is_refused(options, model_of):
    with pytest.raises(UserError, match=f"{next(iter(options))}.*--edit stock"):
        empty_model(tuning_flags(model=str(model_of()), dtype="fp32"), BitsAndBytesConfig(load_in_4bit=True, **options))
