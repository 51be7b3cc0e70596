"""Weights and tokenizers in the formats that their makers publish."""

import base64
import json
import shutil

import pytest
import tiktoken
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from common.data.tokenizer import load_tokenizer
from common.errors import UserError
from common.files import write_json
from common.flags import Flags
from fast_lm.ops.quantized import Quantization
from tests import published
from tests.decoders import adapted_model, assert_equals_stock, load_stock, make_decoder, rows_of
from tests.harness import ROOT
from tests.reference import stock_model


def in_layers(key):
    return "_proj" in key or ".experts." in key


@pytest.mark.parametrize("bits", [4, 16])
@pytest.mark.parametrize("write", published.FORMATS, ids=lambda write: write.__name__)
def test_a_published_format_trains_like_its_decoded_twin(write, bits, model_of, tmp_path, capsys):
    folder, twin = published.publish(
        model_of("qwen3_moe"), tmp_path, published.FORMATS[write], lambda key: in_layers(key) and write
    )
    model, is_fp8 = adapted_model(folder, Quantization() if bits == 4 else None), "fp8" in write.__name__
    assert_equals_stock(model, load_stock(twin), rows_of(), requantize=is_fp8)
    experts, output = model.lm.model.layers[0].mlp.experts.gate_up_proj, capsys.readouterr().out
    if bits == 4 and write is not published.int4_reordered:
        assert experts.dtype == torch.uint8 and 8 * experts.numel() / (8 * 64 * 64) < 5.3
        assert ("published 4-bit codes" in output) != is_fp8 and ("Quantised" in output) == is_fp8
    assert ("held as floats" in output) == (bits == 4 and write is published.int4_reordered)


def test_one_file_can_mix_formats(model_of, tmp_path):
    formats = {
        "lm_head": published.nvfp4_modelopt,
        "experts": published.nvfp4_modelopt,
        "q_proj": published.fp8_per_tensor,
    }
    folder, twin = published.publish(
        model_of("qwen3_moe"), tmp_path, "modelopt", lambda key: next((formats[k] for k in formats if k in key), None)
    )
    model = adapted_model(folder, Quantization())
    assert_equals_stock(model, load_stock(twin), rows_of(), requantize=lambda name: "experts" not in name)


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path):
    folder, twin = published.publish_gpt_oss(make_decoder(tmp_path / "source", "gpt_oss"), tmp_path)
    model = adapted_model(folder, Quantization())
    assert_equals_stock(model, load_stock(twin), rows_of(), requantize=lambda name: "experts" not in name)
    assert model.lm.model.layers[0].mlp.experts.down_proj.nbytes == 8 * 64 * 96 * 4.25 / 8


@pytest.mark.parametrize(
    ("family", "write"), [("kimi_k25", published.int4), ("deepseek_v4", published.deepseek_v4_fp4)]
)
def test_experts_in_their_own_familys_format(family, write, tmp_path):
    source = make_decoder(tmp_path / "source", family)
    folder, twin = published.publish(
        source, tmp_path, published.FORMATS[write], lambda key: ".experts." in key and write
    )
    model = adapted_model(folder, Quantization())
    assert_equals_stock(model, load_stock(twin), rows_of(), requantize=lambda name: ".experts." not in name)


def test_a_model_that_transformers_saved_in_4_bits(model_of, tmp_path):
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    AutoModelForCausalLM.from_pretrained(model_of(), quantization_config=four_bits, device_map="cpu").save_pretrained(
        tmp_path
    )
    assert_equals_stock(
        adapted_model(tmp_path, Quantization()), stock_model(model_of(), 4), rows_of(), requantize=False
    )


def test_unknown_and_incomplete_formats_are_refused(model_of, tmp_path):
    folder, _ = published.publish(
        model_of(), tmp_path, "modelopt", lambda key: in_layers(key) and published.nvfp4_modelopt
    )
    tensors = load_file(folder / "model.safetensors")
    for lost in ("weight_scale_2", "weight_scale"):
        del tensors[f"model.layers.0.mlp.up_proj.{lost}"]
        save_file(tensors, folder / "model.safetensors")
        with pytest.raises(UserError, match="up_proj.weight in .* cannot be decoded"):
            adapted_model(folder, Quantization())
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("modelopt", "awq"))
    with pytest.raises(UserError, match=r"stored quantised \(awq\)"):
        adapted_model(folder)


def test_kimi_k2_needs_no_remote_code(model_of, tmp_path):
    folder = shutil.copytree(model_of("deepseek_v3"), tmp_path / "kimi", ignore=shutil.ignore_patterns("tokenizer*"))
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "kimi_k2",
        "auto_map": {"AutoConfig": "missing.Config", "AutoModelForCausalLM": "missing.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    assert_equals_stock(adapted_model(folder), load_stock(model_of("deepseek_v3")), rows_of())

    tokens = [bytes([byte]) for byte in range(256)] + [b"aB", b"ab", b"12", b"123", b"1234", b" a", "漢".encode()[:2]]
    parts = [r"[\p{Han}]+", r" ?[\p{Lu}]*[\p{Ll}\p{Lo}&&[^\p{Han}]]+", r"\p{N}{1,3}", r"\s+", "."]
    (folder / "tiktoken.model").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(t), n) for n, t in enumerate(tokens))
    )
    (folder / "tokenization_kimi.py").write_text(f"raise SystemExit\nclass T:\n    pat_str = '|'.join({parts!r})\n")
    added = {len(tokens): {"content": "[BOS]"}, len(tokens) + 2: {"content": "[EOS]"}}
    write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": added, "eos_token": "[EOS]"})
    ranks_of = {token: rank for rank, token in enumerate(tokens)}
    theirs = tiktoken.Encoding(
        "", pat_str="|".join(parts), mergeable_ranks=ranks_of, special_tokens={"[EOS]": len(tokens) + 2}
    )
    text = "ab aBab漢字a 12345[EOS]"
    assert load_tokenizer(Flags(model=str(folder))).encode(text) == theirs.encode(text, allowed_special="all")


def test_a_folder_with_only_a_sentencepiece_model(model_of, tmp_path):
    import sentencepiece

    shutil.copy(model_of() / "config.json", tmp_path)
    text = (ROOT / "README.md").read_text().splitlines()
    settings = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 500, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_prefix=tmp_path / "tokenizer", **settings
    )
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    ours = load_tokenizer(Flags(model=str(tmp_path)))
    assert ours.encode("Train the models", add_special_tokens=False) == theirs.encode("Train the models")
