import copy
import http.server
import json
import shutil
import threading
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from common.checkpoint import Checkpoint
from common.data.batches import Batch
from common.data.rows import Row
from common.flags import Flags
from fast_lm.inference.regenerate import regenerate
from fast_lm.inference.speculative import decode, replay
from recipes import eagle_draft as eagle
from tests import reference
from tests.harness import refused, run
from tests.reference import BF16, assert_same_run, assert_same_weights, chat_rows, stock_model
from tests.tiny import VOCAB, make_pairs, make_tokenizer, write_jsonl

STEPS, RATE, UNROLL = 4, 3e-3, 3
LAYER = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
NORMS = [f"midlayer.{name}" for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")] + ["norm"]
TRAINED = ["fc", *(f"midlayer.{name}" for name in LAYER), "lm_head", *NORMS]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 32
TARGETS = {"llama": {"rope_parameters": LLAMA3}, "qwen3": {"head_dim": 32}, "qwen3_moe": {}}


@pytest.fixture(scope="module")
def target_of(model_of):
    return lambda family="llama": model_of(family, num_hidden_layers=8, **copy.deepcopy(TARGETS[family]))


@pytest.fixture(scope="module")
def train(target_of, pairs, tmp_path_factory):
    def train(family="llama", launch=run, **flags):
        defaults = {"model": target_of(family), "output_dir": tmp_path_factory.mktemp("run"), **pairs}
        defaults |= {"max_steps": STEPS, "learning_rate": RATE, "ttt_steps": UNROLL, "draft_vocab_size": 160}
        return launch("eagle_draft", **defaults | flags)

    return train


@pytest.fixture(scope="module")
def baseline(train):
    return train()


def golden_draft(**changes):
    def tensor(number, shape):
        return (
            (0.3 * torch.sin(0.37 * torch.arange(int(np.prod(shape)), dtype=torch.float64) ** 2 + number))
            .view(shape)
            .float()
        )

    settings = {
        "hidden_size": 8,
        "intermediate_size": 12,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 4,
    }
    settings |= {
        "vocab_size": 16,
        "draft_vocab_size": 6,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
        eagle.TAPS: [1, 2, 3],
    }
    draft = eagle.Draft(settings | changes, list(range(6)))
    for number, name in enumerate(TRAINED, start=2):
        weight = draft.get_parameter(f"{name}.weight")
        weight.data = tensor(number, weight.shape) + (name in NORMS)
    return draft, tensor(1, (16, 8)), tensor(15, (7, 24))


def batch_of(*rows):
    return Batch([Row.of(np.array(ids), np.array(ids), "") for ids in rows], 1.0, torch.device("cpu"))


def unrolled_logits(draft, embedding, features, *rows):
    batch = batch_of(*rows)
    outputs, exists = draft.unroll(batch, features, embedding[batch.input_ids], 3)
    return draft.lm_head(outputs), exists


TOKENS = [3, 1, 4, 15, 9, 2, 6]


def test_golden_logits():
    logits, _ = unrolled_logits(*golden_draft(), TOKENS)
    expected = [
        [0.41943, -0.96363, -0.74935, 0.49399, -0.33070, 0.10645],
        [0.24226, -0.84674, -0.70935, 0.64928, -0.27857, 0.10817],
        [0.34080, -1.02222, -0.61525, 0.75186, 0.11029, 0.13988],
    ]
    # Position 3 reads token 4 + k at step k, and the trained tokens start at 1.
    torch.testing.assert_close(
        torch.stack([logits[k, 3 + k] for k in range(3)]), torch.tensor(expected), atol=2e-5, rtol=0
    )
    assert (unrolled_logits(*golden_draft(rope_theta=1e6), TOKENS)[0] - logits).abs().max() > 1e-3


def test_unroll_equals_drafting_token_by_token():
    draft, embedding, features = golden_draft()
    logits, exists = unrolled_logits(draft, embedding, features, TOKENS)
    assert exists.tolist() == [[token >= 1 + step for token in range(1, 7)] for step in range(3)]
    for position in range(4):
        cache = []
        state, _ = draft.decode(embedding[TOKENS[1 : position + 2]], draft.fc(features[: position + 1]), cache)
        for step in range(3):
            torch.testing.assert_close(draft.lm_head(draft.norm(state))[0], logits[step, position + step])
            state, _ = draft.decode(embedding[TOKENS[position + 2 + step :][:1] or [0]], state, cache)


def test_packed_equals_unpacked():
    draft, embedding, features = golden_draft()
    packed, exists = unrolled_logits(draft, embedding, features, TOKENS[:3], TOKENS[3:])
    alone = [unrolled_logits(draft, embedding, features[part], TOKENS[part]) for part in (slice(3), slice(3, 7))]
    assert torch.equal(exists, torch.cat([entry[1] for entry in alone], dim=1))
    torch.testing.assert_close(packed[exists], torch.cat([entry[0] for entry in alone], dim=1)[exists])


class PlainDraft(torch.nn.Module):
    """The published algorithm with explicit masks, one row at a time, from an exported folder."""

    def __init__(self, folder, target, loss):
        super().__init__()
        tensors, self.config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
        self.names = TRAINED + ["input_norm"] * self.config.get("norm_before_fc", False)
        self.weights = torch.nn.ParameterList([tensors[f"{name}.weight"] for name in self.names])
        self.members, self.target, self.kind = tensors["t2d"], target.requires_grad_(False), loss

    def row_loss(self, ids, labels):
        fc, wq, wk, wv, wo, gate, up, down, head, *norms = self.weights
        ids, trained, length = torch.tensor(ids), torch.tensor(labels) != -100, len(ids)
        output = self.target(input_ids=ids[None], output_hidden_states=True)
        state = torch.cat([output.hidden_states[index][0] for index in (2, 4, 5)], dim=-1)
        keys, values, total = [], [], 0

        def norm(x, index):
            return F.rms_norm(x, x.shape[-1:], norms[index], self.config["rms_norm_eps"])

        state = (norm(state, 4) if "input_norm" in self.names else state) @ fc.T
        for step in range(UNROLL):
            tokens, mask, teacher = (
                torch.cat([x[1 + step :], torch.zeros_like(x[: 1 + step])]) for x in (ids, trained, output.logits[0])
            )
            both = torch.cat([norm(self.target.model.embed_tokens(tokens), 0), norm(state, 1)], dim=-1)
            q, k, v = ((both @ w.T).view(length, -1, self.config["head_dim"]).transpose(0, 1) for w in (wq, wk, wv))
            cos, sin = self.target.model.rotary_emb(state, torch.arange(length)[None] + step)
            q, k = (x * cos + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin for x in (q, k))
            keys, values = [*keys, k.repeat_interleave(2, 0)], [*values, v.repeat_interleave(2, 0)]
            visible = torch.cat([torch.ones(length, length).tril(), *[torch.eye(length)] * step], dim=1)
            scores = q @ torch.cat(keys, 1).mT / q.shape[-1] ** 0.5 + visible.log()
            state = state + (scores.softmax(-1) @ torch.cat(values, 1)).transpose(0, 1).flatten(1) @ wo.T
            state = state + (F.silu(norm(state, 2) @ gate.T) * (norm(state, 2) @ up.T)) @ down.T
            p, log_q = teacher[:, self.members].softmax(-1), (norm(state, 3) @ head.T).log_softmax(-1)
            losses = -(p * log_q).sum(-1)
            if self.kind == "lk":
                acceptance = torch.minimum(p, log_q.exp()).sum(-1)
                blend = torch.exp(-3 * acceptance.detach())
                losses = blend * F.kl_div(log_q, p, reduction="none").sum(-1) + (1 - blend) * (1 - acceptance)
            total = total + 0.8**step * (losses * (mask & self.members[teacher.argmax(-1)])).sum()
        return total

    def loss(self, rows):
        return sum(self.row_loss(*row) for row in rows) / sum(label != -100 for _, labels in rows for label in labels)


@pytest.mark.parametrize(
    ("family", "loss", "norms"), [("llama", "ce", "none"), ("qwen3", None, None), ("qwen3_moe", "ce", None)]
)
def test_equals_the_plain_algorithm_and_exports(family, loss, norms, train, target_of, pairs):
    start = train(family, learning_rate=0, max_steps=1, draft_norms=norms)
    result = train(family, loss=loss, draft_norms=norms)
    target, rows = stock_model(target_of(family)), chat_rows(pairs["data"])
    plain = PlainDraft(start.final, target, loss or "lk")
    assert ("input_norm" in plain.names) == (norms is None)
    assert torch.equal(plain.weights[8], target.lm_head.weight[plain.members])
    steps, rates = reference.steps_of(rows, STEPS, seed=42), result.series("train/lr")
    expected = reference.train(
        plain, steps, chat_rows(pairs["eval_data"]), rates, 0.5, betas=(0.9, 0.95), loss_of=PlainDraft.loss
    )
    assert_same_run(result, expected)
    assert min(rates) > 0 and max(rates) == pytest.approx(RATE)

    tensors, config = (
        load_file(result.final / "model.safetensors"),
        json.loads((result.final / "config.json").read_text()),
    )
    assert set(tensors) == {f"{name}.weight" for name in plain.names} | {"d2t", "t2d"}
    assert (tensors["d2t"].dtype, tensors["t2d"].dtype, len(tensors["t2d"])) == (torch.int64, torch.bool, VOCAB)
    assert (tensors["d2t"] + torch.arange(160)).tolist() == tensors["t2d"].nonzero()[:, 0].tolist()
    assert all(tensors["t2d"][label] for _, labels in rows for label in labels if label != -100)
    assert config[eagle.TAPS] == [2, 4, 5] and "eagle_config" not in config and not config["tie_word_embeddings"]
    scaling = config["rope_scaling"] or {"rope_type": "default"}
    assert scaling | {"rope_theta": config["rope_theta"]} == target.config.rope_parameters
    assert {"train/epochacc_2", "train/epochploss_0", "test/epochacc_0", "test/acceptance_length"} <= set(
        result.metrics[3]
    )


@pytest.mark.parametrize(
    "flags",
    [{"ranks": 2}, {"micro_batch_size": 1, "gradient_checkpointing": True}, {"deepspeed_config": "zero0.json"}],
    ids=str,
)
def test_how_a_step_is_split_does_not_change_it(flags, train, baseline):
    result = train(**flags)
    assert_same_run(result, baseline)
    assert result.series("train/acc_1") == pytest.approx(baseline.series("train/acc_1"))


def test_bf16_stays_close(train):
    # With the whole vocabulary: otherwise the teacher's best token decides what counts, and rounding flips near-ties.
    assert_same_run(train(dtype="bf16", ranks=2, draft_vocab_size=VOCAB), train(draft_vocab_size=VOCAB), BF16)


def test_cached_features_equal_live_ones(train, baseline, tmp_path):
    first = train(cache_features=True, cache_dir=tmp_path)
    no_target = (
        "import fast_lm.model.packed_lm as m; m.PackedLM.hidden_states = None; m.PackedLM.check = lambda self: None"
    )
    for result in (first, train(cache_features=True, cache_dir=tmp_path, before=no_target)):
        assert_same_run(result, baseline)
        assert_same_weights(result, baseline)


def test_the_original_flags_and_a_file_with_numbers(target_of, pairs, tmp_path):
    ds_config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 3, "gradient_clipping": 0.25}
    ds_config["optimizer"] = {
        "type": "AdamW",
        "params": {"lr": 0.0, "betas": [0.9, 0.95], "weight_decay": 0.0, "adam_w_mode": True},
    }
    ds_config["scheduler"] = {
        "type": "WarmupDecayLR",
        "params": {"warmup_min_lr": 0, "warmup_max_lr": 5e-5, "warmup_num_steps": 2, "total_num_steps": 800},
    }
    (tmp_path / "ds.json").write_text(json.dumps(ds_config | {"zero_optimization": {"stage": 2}}))
    flags = {
        "basepath": target_of(),
        "trainpath": pairs["data"],
        "testpath": pairs["eval_data"],
        "savedir": tmp_path / "run",
    }
    result = run(
        "eagle_draft", **flags, model_type="llama", local_rank=0, deepspeed_config=tmp_path / "ds.json", num_epochs=1
    )
    result.folder = tmp_path / "run"
    assert result.plan["global_batch_size"] == 3 and max(result.series("train/lr")) == pytest.approx(5e-5)
    assert "overrides --grad_clip" in result.output


def test_regenerate_then_measure(train, target_of, tmp_path):
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in make_pairs(6)])
    flags = {"data": prompts, "max_new_tokens": 12, "cache_dir": tmp_path, "eval_data": None, "eval_fraction": 0}
    result = train(
        regenerate=True,
        regenerate_batch_size=2,
        ranks=2,
        draft_vocab_size=VOCAB,
        max_steps=30,
        learning_rate=1e-2,
        **flags,
    )
    target, tokenizer, greedy = stock_model(target_of()), make_tokenizer(), {}
    rewritten = [json.loads(line)["messages"] for line in next(tmp_path.glob("regenerated/*/chats.jsonl")).open()]
    assert len(rewritten) == 6
    for question, answer in rewritten:
        ids = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        greedy[tuple(ids)] = target.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[
            0, len(ids) :
        ].tolist()
        assert answer["content"] == tokenizer.decode(greedy[tuple(ids)]).removesuffix("<|im_end|>")

    config = eagle.Config(model=str(target_of()), dtype="fp32", measure=str(result.final))
    ours = eagle.Target(config)
    draft = eagle.load_draft(config, ours)
    tokens = passes = 0
    with ours.loaded().stock():
        for prompt, expected in greedy.items():
            decoded, prompt_passes = decode(ours, draft, list(prompt), 3, [1], 12)
            assert decoded == expected
            # The passes that training's own unroll predicts for these tokens.
            row = Row.of(np.array([*prompt, *expected]), np.array([-100] * len(prompt) + expected), "")
            hits, place, predicted = draft(Batch([row], 1.0, torch.device("cpu")), ours, 3, "ce")[2], 0, 0
            while place < len(expected) - 1:
                place += 1 + int(F.pad(hits, (0, 3))[:, place : place + 3].diagonal().cumprod(0).sum())
                predicted += 1
            assert prompt_passes == predicted
            assert replay(ours, draft, Batch([row], 1.0, torch.device("cpu")), 3, 0).tolist() == [
                len(expected) - 1,
                predicted,
            ]
            tokens, passes = tokens + len(decoded) - 1, passes + prompt_passes
    assert tokens > passes
    report = json.loads((train(measure=result.final, **flags).folder / "measure.json").read_text())
    assert report["acceptance_length"] == tokens / passes and report["equal_to_greedy"] == 6


def test_regenerate_holds_out_the_test_split(target_of, tmp_path):
    splits = {name: datasets.Dataset.from_list([{"prompt": name}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    flags = Flags(model=str(target_of()), data=str(tmp_path / "set"), cache_dir=str(tmp_path))
    flags.eval_data = flags.data
    rewritten = regenerate(flags, make_tokenizer(), lambda chats: [("yes", False)] * len(chats), 1, [])
    prompts = [json.loads(Path(name).read_text())["messages"][0] for name in (rewritten.data, rewritten.eval_data)]
    assert [prompt["content"] for prompt in prompts] == ["train", "test"]


def test_regenerate_through_a_server_resumes(train, tmp_path):
    asked = []

    class Server(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"])
            status = {2: 429, 5: 400}.get(len(asked), 200)  # the first is tried again; the second ends the run
            self.send_response(status if self.headers["Authorization"] == "Bearer hush-hush" else 401)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": f"re {asked[-1]}"}}]}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = {
            "regenerate_url": f"http://127.0.0.1:{server.server_port}/v1",
            "regenerate_batch_size": 1,
            "cache_dir": tmp_path,
        }
        flags |= {"env": {"REGENERATE_API_KEY": "hush-hush"}, "eval_data": None, "output_dir": tmp_path / "run"}
        assert "--regenerate_url" in train(launch=refused, **flags)
        result = train(**flags)
        server.shutdown()
    assert len(asked) == 12
    for line in next(tmp_path.glob("regenerated/*/chats.jsonl")).open():
        question, answer = json.loads(line)["messages"]
        assert answer["content"] == f"re {question['content']}"
    assert "hush-hush" not in result.output + (result.folder / "run.json").read_text()


def test_refusals(train, baseline, model_of, tmp_path):
    assert "has 2 layers" in train(model=model_of(), launch=refused)
    assert "--model_type is qwen3" in train(model_type="qwen3", launch=refused)
    assert "draft_vocab_size: was 160, is now 64" in train(
        output_dir=baseline.folder, draft_vocab_size=64, launch=refused
    )
    (tmp_path / "draft.json").write_text('{"vocab_size": 128256}')
    assert "vocab_size 128256" in train(draft_config=tmp_path / "draft.json", launch=refused)
    full_disk = (
        "import shutil; usage = shutil.disk_usage('.'); shutil.disk_usage = lambda path: usage._replace(free=1000)"
    )
    flags = {"cache_features": True, "cache_dir": tmp_path, "accept": "no_room"}
    assert "drop --cache_features" in train(before=full_disk, launch=refused, **flags)
    assert "another target" in train(model=model_of(vocab_size=300), measure=baseline.final, launch=refused)
    stale = shutil.copytree(baseline.final, tmp_path / "stale")
    tensors = load_file(stale / "model.safetensors")
    save_file(tensors | {"d2t": torch.zeros_like(tensors["d2t"])}, stale / "model.safetensors")
    assert "stale" in train(measure=stale, launch=refused)


def test_the_rate_follows_the_width_and_the_best_step_is_the_result(train):
    second_is_best = """
import fast_lm.drafts, torch
lengths = [1, 2, 3, 2, 1]
fast_lm.drafts.replay = lambda *_: torch.tensor([lengths.pop(0), 1.0])
"""
    flags = {"learning_rate": None, "micro_batch_size": 4, "eval_steps": 1, "save_steps": 4, "keep_checkpoints": 1}
    result = train(before=second_is_best, **flags)
    assert "the acceptance length from 1.000 to 3.000" in result.output
    best = Checkpoint(result.folder / "checkpoint-2").read("fc.weight")
    assert torch.equal(load_file(result.final / "model.safetensors")["fc.weight"], best)
    assert max(result.series("train/lr")) == pytest.approx(1.5e-3)
    assert eagle.default_rate(4096) == 2.1e-4
