"""eagle_draft with others' drafts, with tuned, quantised and hybrid targets, with sampling, and through a server."""

import collections
import contextlib
import http.server
import json
import threading
import time
import types
from pathlib import Path

import pytest
import torch
import trl
from safetensors.torch import load_file, save_file

from common.files import read_json
from common.masking import Chat, Message, Template
from fast_lm.export.opening import open_result
from fast_lm.inference.speculative import decode
from recipes import eagle_draft as eagle
from tests.decoders import load_stock, make_decoder
from tests.harness import command, refused, run
from tests.recipes.test_eagle_draft import TOKENS, golden_draft, unrolled_logits
from tests.reference import assert_same_run, stock_model
from tests.tiny import make_pairs, make_tokenizer, write_jsonl


@pytest.fixture(scope="module")
def train(model_of, pairs, tmp_path_factory):
    def train(launch=run, **flags):
        defaults = {"model": model_of(num_hidden_layers=8), "output_dir": tmp_path_factory.mktemp("run"), **pairs}
        return launch("eagle_draft", **defaults | {"max_steps": 3, "learning_rate": 3e-3, "ttt_steps": 3} | flags)

    return train


@pytest.fixture(scope="module")
def first(train, tmp_path_factory):
    (path := tmp_path_factory.mktemp("config") / "draft.json").write_text(
        json.dumps({eagle.TAPS: [1, 3, 6], "intermediate_size": 40, "fc_norm": True})
    )
    return train(draft_vocab_size=160, draft_config=path, draft_norms="norm_output,norm_before_residual")


def in_layout(layout, source, folder):
    config, tensors = read_json(source / "config.json"), load_file(source / "model.safetensors")
    del config["target_vocabulary"]
    folder.mkdir()
    if layout == "speculators":
        outer = {key: config.pop(key) for key in ("draft_vocab_size", eagle.TAPS, "fc_norm", "norm_output")}
        del config["norm_before_residual"], config["eagle_config"]  # absent means true there
        config["rope_parameters"] = {"rope_theta": config.pop("rope_theta"), "rope_type": "default"}
        config = outer | {"architectures": ["Eagle3Speculator"], "transformer_layer_config": config}
        tensors = {key.replace("midlayer.", "layers.0."): value for key, value in tensors.items()}
    if layout == "SpecForge":
        del config[eagle.TAPS]
    if layout == "EAGLE":
        del config["head_dim"], config["rope_theta"]
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("layout", ["a checkpoint", "EAGLE", "SpecForge", "speculators"])
def test_a_warm_start_begins_at_its_drafts_loss(layout, first, train, tmp_path):
    folder = (
        first.folder / "checkpoint-3"
        if layout == "a checkpoint"
        else in_layout(layout, first.final, tmp_path / "draft")
    )
    result = train(
        init_draft=folder,
        ranks=1 + (layout == "EAGLE"),
        max_steps=1,
        data=write_jsonl(tmp_path / "new.jsonl", [{"prompt": "?", "response": "XYZ"}] * 2),
    )
    for key in ("eval/loss", "test/acceptance_length"):
        assert result.series(key)[0] == pytest.approx(first.series(key)[-1], rel=1e-5)
    assert read_json(result.final / "config.json") == read_json(first.final / "config.json")
    assert load_file(result.final / "model.safetensors")["d2t"].equal(
        load_file(first.final / "model.safetensors")["d2t"]
    )
    assert "and the acceptance length from" in result.output


@pytest.mark.parametrize("norms", [["fc_norm", "norm_output"], ["norm_before_fc", "norm_before_residual"]], ids=str)
def test_with_further_norms_the_unroll_still_equals_drafting(norms):
    draft, embedding, features = golden_draft(**dict.fromkeys(norms, True))
    logits, cache = unrolled_logits(draft, embedding, features, TOKENS)[0], []
    assert (logits - unrolled_logits(*golden_draft(), TOKENS)[0]).abs().max() > 0.01
    state, found = draft.decode(embedding[TOKENS[1:4]], draft.fuse(features[:3]), cache)
    for step in range(3):
        torch.testing.assert_close(found[0], logits[step, 2 + step])
        state, found = draft.decode(embedding[TOKENS[4 + step]][None], state, cache)


def test_a_run_with_its_adapter_is_the_target_that_its_merge_is(first, train, model_of, pairs, tmp_path):
    tuned = run(
        "lit_lora_pretrain",
        model=model_of(num_hidden_layers=8),
        output_dir=tmp_path / "tuned",
        max_steps=2,
        learning_rate=0.3,
        **pairs,
    )
    command("merge", tuned.folder, "--dtype", "fp32")
    flags = {
        "cache_features": True,
        "cache_dir": tmp_path,
        "regenerate": True,
        "max_new_tokens": 6,
        "init_draft": first.folder,
    }
    base, result = train(**flags), train(model=tuned.folder, **flags)
    assert_same_run(result, train(model=tuned.folder / "merged", **flags))
    assert result.series("eval/loss")[0] != pytest.approx(base.series("eval/loss")[0], rel=1e-3)
    assert f"--model {tuned.folder} " in result.output.splitlines()[-1]
    assert (
        open_result(str(result.folder)).layers.loras and "adapter `tuned`" in (result.final / "README.md").read_text()
    )


def test_a_target_in_4_bits_is_its_dequantised_twin(train, model_of, tmp_path):
    stock_model(model_of(num_hidden_layers=8), 4).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    assert_same_run(train(bits=4), train(model=tmp_path))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4", "gpt_oss"])
def test_hybrid_and_multimodal_targets_train_and_measure(family, train, tmp_path):
    base = make_decoder(tmp_path / "base", family)
    (tmp_path / "draft.json").write_text(json.dumps({eagle.TAPS: [1, 2, 3]}))
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in make_pairs(4)])
    flags = {"model": base, "data": prompts, "eval_data": prompts, "max_new_tokens": 10, "accept": "held_out_leak"}
    result = train(
        regenerate=True,
        draft_config=tmp_path / "draft.json",
        max_steps=1,
        learning_rate=1e-2,
        save_steps=99,
        eval_steps=99,
        **flags,
    )
    report = read_json(train(measure=result.folder, **flags).folder / "measure.json")
    assert report["equal_to_greedy"] == 4

    # A draft that knows the answer, but for every fourth token, so that guesses are both kept and taken back.
    target, prompt = eagle.Target(eagle.Config(model=str(base), dtype="fp32")), list(range(20, 40))
    answer = (
        load_stock(base)
        .generate(torch.tensor([prompt]), max_new_tokens=16, min_new_tokens=16, do_sample=False)[0]
        .tolist()
    )

    def guess(embedded, state, cache):
        cache[:] = [(cache or [0])[0] + len(embedded)]
        return state[-1:], torch.eye(272)[[answer[cache[0] + 1] - (cache[0] % 4 == 0)]]

    draft = types.SimpleNamespace(taps=[1, 2, 3], vocabulary=torch.arange(272), fuse=lambda x: x, decode=guess)
    with target.loaded().stock():
        assert decode(target, draft, prompt, 2, [], 12) == (answer[20:32], 6)
    assert family != "gemma3" or read_json(result.final / "config.json")["rope_theta"] == 1e6


def test_sampled_decoding_has_the_targets_distribution(model_of):
    """Pearson's statistic over the 6^3 ways to go on, with a draft that is often wrong and lacks two tokens."""
    folder, draws, temperature = (
        model_of(num_hidden_layers=4, vocab_size=6, initializer_range=0.1, hidden_size=16, intermediate_size=16),
        1500,
        0.7,
    )
    target, stock = eagle.Target(eagle.Config(model=str(folder), dtype="fp32")), stock_model(folder)
    torch.manual_seed(0)
    settings = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "draft_vocab_size": 4,
        eagle.TAPS: [1, 2, 3],
    }
    draft = eagle.Draft(settings, [0, 2, 3, 5])
    draft.lm_head.weight.data *= 3
    with target.loaded().stock():
        results = [decode(target, draft, [2, 3], 2, [], 3, temperature) for _ in range(draws)]
    seen = collections.Counter(tuple(tokens) for tokens, _ in results)
    ways = torch.cartesian_prod(*[torch.arange(6)] * 3)
    logits = stock(torch.cat([torch.tensor([[2, 3]]).expand(216, 2), ways], 1)).logits[:, 1:-1].detach()
    expected = draws * (logits / temperature).softmax(-1).gather(2, ways[..., None]).prod(1)[:, 0]
    counts = torch.tensor([seen[tuple(way)] for way in ways.tolist()])
    assert ((counts - expected) ** 2 / expected).sum() < 215 + 4 * (2 * 215) ** 0.5
    assert 0.2 < sum(passes == 1 for _, passes in results) / draws < 0.8


@pytest.mark.parametrize(
    ("name", "text", "thought"),
    [
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes", "Hm."),
        ("gptoss", "<|channel|>final<|message|>Yes", ""),
        ("qwen3", "<think>\nHm.\n</think>\n\nYes", "Hm."),
        ("llama3", "Yes", ""),
    ],
)
def test_reasoning_lands_where_the_template_puts_it(name, text, thought):
    source = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    template, asked = Template(make_tokenizer(source)), Message("user", "Well?")
    answer = template.read_answer(Chat([asked]), text)
    assert (answer.reasoning, answer.content) == (thought, "Yes")
    assert template.render(Chat([asked, answer])).startswith(template.render(Chat([asked]), prompt=True) + text)


@contextlib.contextmanager
def serving(reply):
    """A stand-in server. `reply(prompt, times asked)` gives a status and a body."""
    state = {"asked": collections.Counter(), "open": 0, "most": 0}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                state["asked"][prompt := request["messages"][-1]["content"]] += 1
                state.update(
                    open=state["open"] + 1,
                    most=max(state["most"], state["open"] + 1),
                    temperature=request["temperature"],
                )
            time.sleep(0.05)
            with lock:
                state["open"] -= 1
            status, body = reply(prompt, state["asked"][prompt])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    lock = threading.Lock()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", state
        server.shutdown()


def choice(content, ending="stop", **more):
    return 200, {"choices": [{"message": {"content": content, **more}, "finish_reason": ending}]}


def test_regenerating_survives_a_servers_faults(train, tmp_path):
    def reply(prompt, times):
        return {
            "busy": (429, {}) if times < 3 else choice("at last"),
            "long": (400, {"error": {"message": "This model's maximum context length is 8 tokens"}}),
            "null": choice(None),
            "aborted": choice("half", "abort"),
            "once aborted": choice("half", "abort") if times == 1 else choice("whole"),
        }.get(prompt, choice("Yes", reasoning_content="Hm."))

    prompts = ["busy", "long", "null", "aborted", "once aborted", *"abc"]
    flags = {
        "data": write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": x} for x in prompts]),
        "eval_data": None,
        "cache_dir": tmp_path,
    }
    flags |= {
        "chat_template": Path(trl.__file__).parent / "chat_templates" / "gptoss.jinja",
        "regenerate_batch_size": 4,
        "temperature": 0.5,
    }
    with serving(reply) as (url, state):
        result, again = (
            train(regenerate_url=url, ranks=2, max_steps=1, **flags),
            train(regenerate_url=url, max_steps=1, **flags),
        )
    assert state["most"] <= 4 and state["asked"]["long"] == 1 and state["temperature"] == 0.5
    for words in ("1 x prompt that is too long", "1 x empty answer", "1 x answer that ended with 'abort'"):
        assert words in result.output and words in again.output
    rows = [json.loads(line)["messages"][1] for line in next(tmp_path.glob("regenerated/*/chats.jsonl")).open()]
    assert sorted((row["content"], row.get("reasoning_content")) for row in rows) == [("Yes", "Hm.")] * 3 + [
        ("at last", None),
        ("whole", None),
    ]
    with serving(lambda *_: (400, {"detail": "no such adapter"})) as (url, _):
        assert "no such adapter" in train(regenerate_url=url, launch=refused, **flags | {"temperature": 0})
