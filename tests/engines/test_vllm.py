"""Real vLLM generates from our exports, and is held to stock transformers and peft."""

import json
import shlex
from pathlib import Path

import pytest
import torch

from common.files import read_json
from common.flags import Flags
from fast_lm.weights.reader import Weights
from tests.harness import ROOT, command, run
from tests.recipes import test_mtp
from tests.reference import stock_model, with_adapter
from tests.tiny import VOCAB, make_fp8, make_pairs, make_tokenizer, write_jsonl

pytestmark = pytest.mark.engines
SHAPE = {"head_dim": 32}  # the smallest that vLLM's attention takes
PROMPTS = [row["prompt"] for row in make_pairs(3, seed=2)]
TOKENS = 12
TRAINING = {"max_steps": 4, "learning_rate": 0.01, "system_prompt": "Be brief."}


@pytest.fixture
def vllm(python, tmp_path):
    def answers(model, **options):
        chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
        request = {"model": model, "chats": chats, "max_tokens": TOKENS} | options
        (tmp_path / "request.json").write_text(json.dumps(request, default=str))
        python(Path(__file__).with_name("vllm_generate.py"), tmp_path / "request.json", tmp_path / "answers.json")
        return read_json(tmp_path / "answers.json")

    return answers


@torch.no_grad()
def assert_answers_like(model, found, system=None, tolerance=2e-4):
    """vLLM was sent no system prompt, so any has come from the exported template."""
    for text, prompt, tokens, logprobs in zip(
        PROMPTS, found["prompts"], found["tokens"], found["logprobs"], strict=True
    ):
        chat = [{"role": "system", "content": system}] if system else []
        chat.append({"role": "user", "content": text})
        assert prompt == make_tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        logits = model(input_ids=torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        best = logits.log_softmax(-1).max(-1)
        assert tokens == best.indices.tolist()
        assert logprobs == pytest.approx(best.values.tolist(), abs=tolerance)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_an_adapter_with_the_printed_options(family, vllm, model_of, pairs, tmp_path):
    base, rope = model_of(family, **SHAPE), {"rope_type": "linear", "factor": 2.0}
    result = run(
        "qlora_moe", model=base, output_dir=tmp_path / "run", rope_scaling=json.dumps(rope), **TRAINING, **pairs
    )
    output = command("export", result.folder, format="vllm", output_dir=tmp_path / "vllm", accept="lossy_export")
    words = shlex.split(output.partition("Serve it: ")[2])
    printed = dict(zip(words, words[1:], strict=False))
    options = {"template": printed["--chat-template"], "hf_overrides": json.loads(printed["--hf-overrides"])}
    is_moe = family == "qwen3_moe"  # its kernels refuse fp32
    found = vllm(base, adapter=tmp_path / "vllm", dtype="float16" if is_moe else "float32", **options)

    model = stock_model(base)
    model.model.rotary_emb.inv_freq /= rope["factor"]
    assert_answers_like(with_adapter(model, result.final), found, "Be brief.", 1e-2 if is_moe else 2e-4)


def test_an_fp8_merge(vllm, model_of, pairs, tmp_path):
    source = model_of("qwen3", **SHAPE, hidden_size=128, intermediate_size=128, num_key_value_heads=4)
    make_fp8(source, tmp_path / "fp8", tmp_path / "twin", block=(128, 128), with_mtp=False)
    result = run("qlora_moe", model=tmp_path / "fp8", output_dir=tmp_path / "run", **TRAINING, **pairs)
    command("merge", result.folder, output_dir=tmp_path / "merged", accept="lossy_export")
    model, merged = stock_model(tmp_path / "twin"), Weights(Flags(model=str(tmp_path / "merged")))
    assert merged.bits_of("model.layers.0.mlp.up_proj.weight") == 8
    model.load_state_dict({name: merged.read(name) for name in model.state_dict()})
    assert_answers_like(model, vllm(tmp_path / "merged"), "Be brief.")


@pytest.mark.parametrize(
    ("method", "script", "flags"),
    [
        ("eagle3", "recipes/eagle_draft.py", {"draft_vocab_size": VOCAB // 2, "ttt_steps": 3}),
        ("dspark", "examples/eagle_draft/dspark.py", {"draft_layers": 2, "markov_rank": 8, "block_size": 3}),
    ],
    ids=["eagle3", "dspark"],
)
def test_a_draft_needs_the_passes_that_measure_counts(method, script, flags, vllm, model_of, tmp_path):
    base = model_of("qwen3", num_hidden_layers=8, **SHAPE)
    data = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    both = {"model": base, "data": data, "dtype": "fp32", "max_new_tokens": TOKENS, "chain": 3}
    flags = flags | {"regenerate": True, "eval_fraction": 0, "max_steps": 15, "learning_rate": 3e-3, "save_steps": 15}
    final = run(ROOT / script, output_dir=tmp_path / "run", **both, **flags).final
    run(ROOT / script, measure=final, output_dir=tmp_path / "measured", **both)
    measured = read_json(tmp_path / "measured/measure.json")

    found = vllm(base, speculative_config={"method": method, "model": final, "num_speculative_tokens": 3})
    assert_answers_like(stock_model(base), found)
    assert 1.1 < measured["acceptance_length"] < 3.6  # some guesses stand, and some fall
    assert found["passes"] == round(measured["tokens"] / measured["acceptance_length"])


def test_a_tuned_mtp_head_needs_the_passes_that_measure_counts(vllm, tmp_path):
    # vLLM's recurrent layers need compiled kernels. The head itself has none.
    shape = SHAPE | {"layer_types": ["full_attention"] * 4, "max_position_embeddings": 256}
    _, result, flags = test_mtp.tune_away_and_back(tmp_path, last_steps=3, **shape)
    flags |= {"data": write_jsonl(tmp_path / "asked.jsonl", [{"prompt": prompt} for prompt in PROMPTS])}
    flags |= {"max_new_tokens": TOKENS, "output_dir": tmp_path / "measured"}
    run(test_mtp.SCRIPT, "--measure", model=result.final, **flags)
    measured = read_json(tmp_path / "measured/measure.json")

    found = vllm(result.final, speculative_config={"method": "mtp", "num_speculative_tokens": 3})
    assert_answers_like(stock_model(result.final), found)
    assert 1.3 < measured["acceptance_length"] < 3.6  # some guesses stand, and some fall
    assert found["passes"] == round(measured["tokens"] / measured["acceptance_length"])
