"""The plain reference: a stock model with stock peft, one unpadded row at a time, full logits.

It shares no code with the recipes.
"""

import json
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from bitsandbytes.functional import dequantize_blockwise, quantize_4bit
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.tiny import make_tokenizer

# bf16 keeps 8 bits: each rounding is off by up to 0.4%, and in a model this small a near-tie between two experts
# can flip. Losses average that out; a gradient norm does less so. A wrong scale is off by 30% or more.
BF16 = {"loss": 0.01, "norm": 0.08}
FP32 = {"loss": 1e-4, "norm": 1e-4}


def chat_rows(path):
    """(ids, labels) for prompt/response rows in ChatML, put together by hand."""
    tokenizer, rows = make_tokenizer(), []
    for row in map(json.loads, path.read_text().splitlines()):
        prompt = tokenizer.encode(f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n")
        answer, newline = tokenizer.encode(f"{row['response']}<|im_end|>"), tokenizer.encode("\n")
        rows.append((prompt + answer + newline, [-100] * len(prompt) + answer + [-100]))
    return rows


def steps_of(rows, count, seed, size=4):
    """The rows of each step, in the order that stored runs depend on."""
    steps = []
    for epoch in range(count):
        order = np.random.default_rng([seed, epoch, 1, 0]).permutation(len(rows))
        steps += [[rows[index] for index in order[start : start + size]] for start in range(0, len(rows), size)]
    return steps[:count]


def after_4_bits(matrix, quant_type="nf4", double_quant=True):
    """Quantised by bitsandbytes, and read back from its table. Its own `dequantize_4bit` takes the wrong scales on a
    CPU with AVX-512, if the width is a multiple of 16 but not of 64."""
    packed, state = quantize_4bit(matrix, blocksize=64, quant_type=quant_type, compress_statistics=double_quant)
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if double_quant else state.absmax
    codes = torch.cat([packed >> 4, packed & 15], dim=1).flatten()[: matrix.numel()]
    return (state.code[codes.long()] * scales.repeat_interleave(64)[: len(codes)]).view(matrix.shape)


def stock_model(folder, bits=None):
    """With `bits`, it holds the weights as they are after quantising each matrix and dequantising it again."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    for name, weight in model.named_parameters() if bits else ():
        if ("proj" in name or "input_gate" in name) and "router" not in name and weight.dim() > 1:
            for matrix in weight.data.view(-1, *weight.shape[-2:]):
                if bits == 8:
                    scale = matrix.abs().amax(1, keepdim=True) / 127
                    matrix.copy_((matrix / scale).round() * scale)
                else:
                    matrix.copy_(after_4_bits(matrix))
    return model


def with_adapter(model, folder):
    """Stock peft must find every tensor that it expects, and use every tensor of the file."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = PeftModel.from_pretrained(model, folder, is_trainable=True)
    assert not [str(warning.message) for warning in caught if "missing" in str(warning.message).lower()]
    saved, loaded = (
        load_file(folder / "adapter_model.safetensors"),
        get_peft_model_state_dict(model, save_embedding_layers=False),
    )
    assert set(saved) == set(loaded)
    for key, tensor in saved.items():
        assert torch.equal(tensor, loaded[key]), key
    return model.eval()


def mean_loss(model, rows):
    total = 0
    for ids, labels in rows:
        logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
        total = total + F.cross_entropy(logits[:-1], torch.tensor(labels[1:]), reduction="sum")
    return total / sum(label != -100 for _, labels in rows for label in labels[1:])


def train(
    model, steps, held_out, rates, clip=1.0, weight_decay=0.0, decay_vectors=True, betas=(0.9, 0.999), loss_of=mean_loss
):
    """The series that a run logs."""
    model.eval()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.dim() > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in trained if weight.dim() == 1], "weight_decay": weight_decay * decay_vectors},
    ]
    optimizer = torch.optim.AdamW(groups, betas=betas)
    series = {
        "eval/loss": [loss_of(model, held_out).item()],
        "train/loss": [],
        "train/grad_norm": [],
        "train/lr": rates,
    }
    for rows, rate in zip(steps, rates, strict=True):
        loss = loss_of(model, rows)
        loss.backward()
        series["train/loss"].append(loss.item())
        series["train/grad_norm"].append(torch.nn.utils.clip_grad_norm_(trained, clip).item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    series["eval/loss"].append(loss_of(model, held_out).item())
    series["train/tokens"] = [sum(len(ids) for ids, _ in rows) for rows in steps]
    return series


def series_of(result):
    series = {key: result.series(key) for key in ("train/loss", "train/grad_norm", "train/lr", "train/tokens")}
    return series | {"eval/loss": [result.series("eval/loss")[index] for index in (0, -1)]}


def assert_same_run(result, expected, tolerance=FP32):
    found = series_of(result)
    expected = expected if isinstance(expected, dict) else series_of(expected)
    assert found["train/tokens"] == expected["train/tokens"]
    assert found["train/lr"] == pytest.approx(expected["train/lr"], rel=1e-6)
    for key, kind in (("train/loss", "loss"), ("eval/loss", "loss"), ("train/grad_norm", "norm")):
        assert found[key] == pytest.approx(expected[key], rel=tolerance[kind]), (key, found[key], expected[key])
    assert abs(found["eval/loss"][1] / found["eval/loss"][0] - 1) > 10 * FP32["loss"], "nothing was learned"


def final_tensors(result):
    return {key: value for path in result.final.glob("*.safetensors") for key, value in load_file(path).items()}


def assert_same_weights(result, expected, exact=False):
    found = final_tensors(result)
    expected = expected if isinstance(expected, dict) else final_tensors(expected)
    assert found and set(found) == set(expected)
    for key, tensor in found.items():
        if exact:
            assert torch.equal(tensor, expected[key]), key
        else:  # Adam turns the rounding noise of a near-zero gradient into a whole step, in a few elements
            assert np.mean(((tensor.double() - expected[key].double()).abs() > 1e-4).numpy()) < 0.002, key
