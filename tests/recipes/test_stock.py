"""The `stock` edits: stock transformers, peft and bitsandbytes on common/ alone."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from llm_recipes import new
from tests.harness import refused, run
from tests.reference import assert_same_run, assert_same_weights, chat_rows, mean_loss, stock_model, with_adapter

WITHOUT_FAST_LM = """
import sys
for name in [name for name in sys.modules if name.startswith("fast_lm")] + ["fast_lm"]:
    sys.modules[name] = None
"""
QUICK = {"max_steps": 4, "learning_rate": 5e-3, "lora_dropout": 0}


@pytest.fixture
def stock(pairs, tmp_path):
    def start(recipe, folder, option="", launch=run, **flags):
        path = tmp_path / f"my_{recipe}.py"
        if not path.exists():
            new.copy_recipe(recipe, str(path), "stock")
            path.write_text(path.read_text().replace("LoraConfig(\n", f"LoraConfig({option}\n"))
        return launch(path, output_dir=tmp_path / folder, before=WITHOUT_FAST_LM, **pairs | QUICK | flags)

    return start


def in_4_bits(folder):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, device_map={"": "cpu"})
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


@pytest.mark.parametrize(
    ("recipe", "family", "option", "flags"),
    [
        ("coder_sft", "llama", "use_dora=True,", {"use_lora": True}),
        ("qlora_moe", "mixtral", "use_dora=True,", {"lora_experts": False}),
        ("qlora_moe", "qwen3_moe", "", {"lora_r": 4}),
    ],
)
def test_it_stops_resumes_on_two_ranks_and_writes_an_adapter(recipe, family, option, flags, stock, model_of, pairs):
    flags |= {"model": model_of(family), "option": option}
    alone = stock(recipe, "alone", **flags)
    assert "Stopped and saved" in stock(recipe, "two", stop_after_steps=2, ranks=2, **flags).output
    result = stock(recipe, "two", ranks=2, **flags)
    assert_same_run(result, alone)
    assert_same_weights(result, alone)
    base = in_4_bits(model_of(family)) if recipe == "qlora_moe" else stock_model(model_of(family))
    model = PeftModel.from_pretrained(base, result.final).eval()
    assert model.peft_config["default"].use_dora == bool(option)
    loss = mean_loss(model, chat_rows(pairs["eval_data"])).item()
    assert loss == pytest.approx(result.series("eval/loss")[-1], rel=1e-4)


def test_coder_sft_and_its_stock_copy_agree_from_one_adapter(stock, model_of, pairs, tmp_path):
    torch.manual_seed(0)
    settings = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(stock_model(model_of()), settings).save_pretrained(tmp_path / "first")
    ours = run("coder_sft", init_adapter=tmp_path / "first", output_dir=tmp_path / "ours", **pairs, **QUICK)
    result = stock("coder_sft", "stock", init_adapter=tmp_path / "first")
    assert_same_run(result, ours)
    assert_same_weights(result, ours)
    with_adapter(stock_model(model_of()), result.final)


def test_full_tuning_under_zero_3_equals_the_recipe(stock, model_of, pairs, tmp_path):
    flags = {"model": model_of("granitemoe"), "lora_dropout": None}
    ours = run("coder_sft", output_dir=tmp_path / "ours", **pairs | QUICK | flags)
    result = stock("coder_sft", "stock", deepspeed="zero3.json", ranks=2, **flags)
    assert_same_run(result, ours)
    loss = mean_loss(stock_model(result.final), chat_rows(pairs["eval_data"])).item()
    assert loss == pytest.approx(ours.series("eval/loss")[-1], rel=1e-4)


@pytest.mark.parametrize(
    "flags",
    [{"add_tokens": "<x>"}, {"eval_samples": 2}, {"eval_score": "number"}, {"router_aux_loss_coef": 0.1}],
    ids=str,
)
def test_flags_that_need_fast_lm_are_refused(flags, stock, model_of):
    output = stock("qlora_moe", "run", launch=refused, model=model_of("mixtral"), **flags)
    assert f"--{next(iter(flags))} needs fast_lm" in output
