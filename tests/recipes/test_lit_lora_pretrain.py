import csv
import json
import shutil
import struct
from collections import Counter

import numpy as np
import pytest
import torch
import yaml

from common.data.batches import BatchSampler
from common.data.claire import weights_from_csv
from common.data.corpora import prepare_corpora
from common.data.tokenizer import load_tokenizer
from common.flags import Flags
from tests import reference
from tests.harness import command, refused, run
from tests.reference import BF16, assert_same_run, stock_model, with_adapter
from tests.tiny import VOCAB, make_tokenizer

STEPS, RATE, WIDTH = 4, 2e-3, 17


def write_corpus(folder, prefix, rows, rate=1.0, per_file=4):
    padded = [row + [-1] * (WIDTH - len(row)) for row in rows + [[]] * (-len(rows) % per_file)]
    for number in range(len(padded) // per_file):
        tokens = np.array(padded[number * per_file : (number + 1) * per_file], dtype="<i2")
        (folder / f"{prefix}_{number:010d}.bin").write_bytes(
            struct.pack("<7sQBQ", b"LITPKDS", 1, 3, tokens.size) + tokens.tobytes()
        )
    metadata = {
        "num_files": len(padded) // per_file,
        "num_samples": len(rows),
        "sampling_rate": rate,
        "block_size": WIDTH,
    }
    (folder / f"{prefix}_metadata.json").write_text(json.dumps(metadata))


def rows_from(first, count):
    """A row's first token tells its corpus and its number."""
    generator = np.random.default_rng(first)
    return [[first + n, *generator.integers(3, 12, generator.integers(1, WIDTH - 1)).tolist(), 1] for n in range(count)]


CORPORA = {
    "FR--Meetings--TRAIN": (rows_from(20, 9), 6.0),
    "FR--Meetings--TRAIN_2": (rows_from(40, 5), 1.0),  # the first prefix begins this one
    "EN--Talks--TRAIN": (rows_from(60, 6), 3.0),
    "FR--Meetings--TEST": (rows_from(80, 3), 1.0),
    "EN--Talks--TEST": (rows_from(90, 1), 1.0),
}


@pytest.fixture(scope="module")
def prepared(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    for prefix, (rows, rate) in CORPORA.items():
        write_corpus(folder, prefix, rows, rate)
    (folder / "lit_config.json").write_text(json.dumps({"block_size": WIDTH - 1, "padded_vocab_size": VOCAB}))
    shutil.copy(model_of() / "tokenizer_config.json", folder)
    return folder


@pytest.fixture(scope="module")
def train(model_of, prepared, tmp_path_factory):
    def train(launch=run, **flags):
        defaults = {
            "model": model_of(),
            "data": prepared,
            "output_dir": tmp_path_factory.mktemp("run"),
            "dtype": "fp32",
        }
        defaults |= {
            "max_steps": STEPS,
            "learning_rate": RATE,
            "global_batch_size": 4,
            "warmup_steps": 2,
            "lora_dropout": 0,
        }
        return launch("lit_lora_pretrain", **defaults | flags)

    return train


def open_corpora(model, data, language=None, weights=None, **flags):
    flags = Flags(model=str(model), data=str(data), **flags)
    return prepare_corpora(flags, load_tokenizer(flags), language, weights, None)


def labelled(rows):
    return [(row, [-100, *row[1:]]) for row in rows]


@pytest.mark.parametrize(
    ("lora", "tied", "flags"),
    [
        (True, False, {"micro_batch_size": 3}),
        (True, True, {}),
        (True, True, {"ranks": 2, "micro_batch_size": 1}),
        (True, False, {"force_fsdp": True}),
        (False, False, {}),
        (False, True, {"ranks": 2}),
        (False, False, {"ranks": 3}),  # no size divides by 3
        (True, True, {"ranks": 2, "dtype": None, "precision": "bf16-true"}),
        (False, False, {"ranks": 2, "dtype": "bf16"}),
        (False, False, {"dtype": "fp16"}),
    ],
    ids=str,
)
def test_equals_the_reference(lora, tied, flags, train, model_of, prepared):
    folder, tolerance = model_of(tie_word_embeddings=tied), BF16 if "dtype" in flags else reference.FP32

    def load(final):
        return with_adapter(stock_model(folder), final) if lora else stock_model(final)

    by_first_token = {row[0]: row for rows, _ in CORPORA.values() for row in rows}
    sampler = BatchSampler(open_corpora(folder, prepared)[0].train, 1337, 4, 4, 1, STEPS)
    steps = [labelled(by_first_token[row.input_ids[0]] for row in sampler.rows(step + 1)) for step in range(STEPS)]
    french, english = (labelled(CORPORA[prefix][0]) for prefix in ("FR--Meetings--TEST", "EN--Talks--TEST"))
    model = load(train(model=folder, use_lora=lora, learning_rate=0, max_steps=1).final)
    expected = reference.train(model, steps, french + english, [RATE / 2] + [RATE] * 3, weight_decay=0.01)
    result = train(model=folder, use_lora=lora, **flags)
    assert_same_run(result, expected, tolerance)
    for name, rows in (("FR/Meetings", french), ("EN/Talks", english)):
        reloaded = reference.mean_loss(load(result.final), rows).item()
        assert reloaded == pytest.approx(result.series(f"eval/loss/{name}")[-1], rel=tolerance["loss"])


MODULES = {
    "query": {"q_proj"}, "key": {"k_proj"}, "value": {"v_proj"}, "projection": {"o_proj"},
    "mlp": {"gate_proj", "up_proj", "down_proj"}, "head": {"lm_head"},
}  # fmt: skip


@pytest.mark.parametrize("switch", MODULES)
def test_each_switch_changes_exactly_its_own_modules(switch, train, model_of):
    folder = model_of(tie_word_embeddings=True)
    result = train(model=folder, **{f"lora_{name}": name == switch for name in MODULES})
    command("merge", result.folder, "--dtype", "fp32")
    base, merged = (stock_model(path).state_dict() for path in (folder, result.folder / "merged"))
    assert {key.split(".")[-2] for key in base if not torch.equal(base[key], merged[key])} == MODULES[switch]
    assert json.loads((result.folder / "lora_config.json").read_text())[f"to_{switch}"]


def test_prepared_rows_come_by_weight_and_without_padding(model_of, prepared):
    data, held_out = open_corpora(model_of(), prepared)
    trained = [row for prefix, (rows, _) in CORPORA.items() if "TRAIN" in prefix for row in rows]
    assert sorted(row.input_ids.tolist() for row in data.train) == sorted(trained)
    assert data.stats.dropped == {"only padding": 3 + 3 + 2 + 1 + 3} and set(held_out) == {"FR/Meetings", "EN/Talks"}
    sampler = BatchSampler(data.train, 0, 20, 20, 1, 500)
    drawn = Counter(int(row.input_ids[0]) for step in range(1, 501) for row in sampler.rows(step))
    for first, share in ((20, 0.6), (40, 0.1), (60, 0.3)):
        counts = [count for token, count in drawn.items() if first <= token < first + 20]
        assert sum(counts) / 10_000 == pytest.approx(share, abs=0.015)
        assert max(counts) - min(counts) <= 1  # whole passes over a corpus
    fresh = BatchSampler(open_corpora(model_of(), prepared)[0].train, 0, 20, 20, 1, 500)
    assert [row.origin for row in fresh.rows(450)] == [row.origin for row in sampler.rows(450)]
    assert set(open_corpora(model_of(), prepared, "fr")[1]) == {"FR/Meetings"}


CLAIRE_CSV = """dataset,language,named,asr,text,spontaneous,conversations,turns,words,punctuation,special
FR/Meetings,fr,False,True,False,True,3,100,900,0,0
FR/Meetings/TRAIN,fr,False,True,False,True,2,80,720,0,0
FR/Meetings/TEST,fr,False,True,False,True,1,20,180,0,0
FR/AssembleeNationale,fr,True,False,True,False,9,1000,15000,0,0
EN/MediaSum,en,True,False,True,False,9,400,6000,0,0
EN/Europarl,en,True,False,True,False,9,400,2000,0,0
"""


def test_claire_weights(tmp_path):
    (tmp_path / "claire_metadata.csv").write_text(CLAIRE_CSV)
    (tmp_path / "claire_data_groups.json").write_text('{"EN/MediaSum": "EN/All", "EN/Europarl": "EN/All"}')
    # French sizes: 1000 + 800 + 200 + 16000 / 4 / 4 = 3000. English: 6400 / 4 / 16 + 2400 / 4 / 2 = 400.
    expected = {
        "FR/Meetings": 66.3 * 800 / 3000,
        "FR/AssembleeNationale": 66.3 / 3,
        "EN/MediaSum": 33.7 / 4,
        "EN/Europarl": 33.7 * 3 / 4,
    }
    assert weights_from_csv(tmp_path / "claire_metadata.csv") == pytest.approx(expected | {"EN/All": 33.7})


def test_raw_corpora_and_their_weights(model_of, tmp_path):
    for name, size in (("FR/Meetings/train", 400), ("FR/Meetings/test", 50), ("FR/Meetings/full", 450), ("notes", 100)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.txt").write_text("[speaker001:] " + "a" * (size - 14))
    data, held_out = open_corpora(model_of(), tmp_path, max_length=11, eval_fraction=0.2)
    assert {name: len(rows) for name, rows in held_out.items()} == {"FR/Meetings": 5, "notes": 2}
    assert data.train.shares == pytest.approx([0.8, 0.2])
    assert open_corpora(model_of(), tmp_path, weights="notes=3,FR/Meetings=1")[0].train.shares == pytest.approx(
        [0.25, 0.75]
    )
    (tmp_path / "metadata.csv").write_text("Dataset;Weight\r\nnotes;0,9\r\nFR/Meetings;0,1\r\n", encoding="utf-16")
    assert open_corpora(model_of(), tmp_path)[0].train.shares == pytest.approx([0.1, 0.9])


def write_litgpt(folder, model, interleaved):
    config, falcon = model.config, model.config.model_type == "falcon"
    groups = config.num_kv_heads if falcon else config.num_key_value_heads
    renames = {
        "model.embed_tokens": "transformer.wte", "word_embeddings": "wte", "model.norm": "transformer.ln_f",
        "model.layers": "transformer.h", "input_layernorm": "norm_1", "ln_attn": "norm_1", "ln_mlp": "norm_2",
        "post_attention_layernorm": "norm_2", "self_attn.o_proj": "attn.proj", "self_attention.dense": "attn.proj",
        "gate_proj": "fc_1", "up_proj": "fc_2", "down_proj": "proj", "dense_h_to_4h": "fc", "dense_4h_to_h": "proj",
    }  # fmt: skip
    state, lit, per_group = model.state_dict(), {}, 4 // groups
    for layer in range(2):
        if falcon:
            heads = state.pop(f"transformer.h.{layer}.self_attention.query_key_value.weight").split(16)
            q, k, v = (
                [h for i, h in enumerate(heads) if i % (per_group + 2) < per_group],
                heads[per_group :: per_group + 2],
                heads[per_group + 1 :: per_group + 2],
            )
        else:
            q, k, v = (state.pop(f"model.layers.{layer}.self_attn.{name}_proj.weight").split(16) for name in "qkv")
        by_group = [head for g in range(groups) for head in (*q[g * per_group : (g + 1) * per_group], k[g], v[g])]
        lit[f"transformer.h.{layer}.attn.{'attn' if interleaved else 'qkv'}.weight"] = torch.cat(
            by_group if interleaved else [*q, *k, *v]
        )
    for key, tensor in state.items():
        for old, new in renames.items():
            key = key.replace(old, new)
        lit[key] = tensor
    make_tokenizer().save_pretrained(folder)
    torch.save(
        {"model": lit} if interleaved else lit, folder / "lit_model.pth", pickle_protocol=5 if interleaved else 2
    )
    settings = {
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_query_groups": groups,
        "padded_vocab_size": VOCAB,
        "block_size": 512,
    }
    settings |= {
        "rotary_percentage": 1.0,
        "parallel_residual": falcon,
        "bias": False,
        "shared_attention_norm": falcon and groups == 1,
    }
    settings |= {"norm_eps": 1e-5 if falcon else 1e-6, "intermediate_size": 256 if falcon else 96}
    classes = dict(
        zip(
            ("norm_class", "mlp_class"), ("LayerNorm", "GptNeoxMLP") if falcon else ("RMSNorm", "LLaMAMLP"), strict=True
        )
    )
    if interleaved:
        (folder / "lit_config.json").write_text(
            json.dumps(settings | {f"_{key}": name for key, name in classes.items()})
        )
    else:
        (folder / "model_config.yaml").write_text(
            yaml.dump(settings | {f"{key}_name": name for key, name in classes.items()})
        )
    return folder


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}), ("falcon", {"num_kv_heads": 1})],
    ids=str,
)
def test_litgpt_folders_give_the_right_logits(family, changes, interleaved, train, model_of, tmp_path):
    stock, ids = stock_model(model_of(family, **changes)), torch.arange(5, 30)[None]
    result = train(model=write_litgpt(tmp_path, stock, interleaved), learning_rate=0, max_steps=1, use_lora=False)
    torch.testing.assert_close(stock_model(result.final)(input_ids=ids).logits, stock(input_ids=ids).logits)
    expected = reference.mean_loss(stock, labelled(CORPORA["EN--Talks--TEST"][0])).item()
    assert result.series("eval/loss/EN/Talks")[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_litgpt_file_cannot_run_code(protocol, train, model_of, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(
        {"weight": Trap()},
        write_litgpt(tmp_path, stock_model(model_of()), True) / "lit_model.pth",
        pickle_protocol=protocol,
    )
    assert "cannot be opened safely" in train(model=tmp_path, launch=refused)
    assert not (tmp_path / "ran").exists()


def test_ranks_with_different_clocks_decide_together(train):
    odd_clock = (
        "import os, time; now = time.monotonic; time.monotonic = lambda: now() * (1e6 if os.environ['RANK'] == "
        "'{}' else 1)"
    )
    for fast_rank, expected in ((1, [1, 4]), (0, [1, 2, 3, 4])):
        result = train(
            ranks=2, save_interval=1000, eval_interval=1000, keep_checkpoints=9, before=odd_clock.format(fast_rank)
        )
        assert sorted(path.name for path in result.folder.glob("checkpoint-*")) == [
            f"checkpoint-{step}" for step in expected
        ]
        assert [line["step"] for line in result.metrics if "eval/loss" in line] == [0, *expected]


def test_early_stopping_keeps_the_best_and_survives_a_resume(train, model_of):
    flags = {
        "early_stopping": 3,
        "interval_unit": "step",
        "eval_interval": 1,
        "max_steps": 60,
        "learning_rate": 0.03,
        "keep_checkpoints": 1,
    }
    whole = train(**flags)
    losses = whole.series("eval/loss")
    assert len(losses) < 60 and losses[-4] == min(losses[1:])
    held_out = labelled(CORPORA["FR--Meetings--TEST"][0] + CORPORA["EN--Talks--TEST"][0])
    assert reference.mean_loss(with_adapter(stock_model(model_of()), whole.final), held_out).item() == pytest.approx(
        losses[-4], rel=1e-4
    )
    resumed = train(output_dir=train(stop_after_steps=len(losses) - 2, **flags).folder, **flags)
    assert resumed.series("eval/loss") == losses
    reference.assert_same_weights(resumed, whole, exact=True)
    assert "ended early" in train(output_dir=whole.folder, expect=2, **flags | {"max_steps": 90}).output
    assert whole.final.exists()


def test_max_checkpoints_and_try_small_survive_a_resume(train):
    flags = {"max_checkpoints": 3, "interval_unit": "step", "save_interval": 3, "max_steps": 20}
    result = train(output_dir=train(stop_after_steps=4, **flags).folder, **flags)
    with (result.folder / "metrics.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert [int(line["step"]) for line in lines] == list(range(7)) and float(lines[-1]["tokens_per_second"]) > 0
    assert "is finished" in train(output_dir=result.folder, **flags).output
    trial = train(output_dir=train(try_small=True, stop_after_steps=1).folder, try_small=True)
    assert [line["step"] for line in trial.metrics] == [0, 1, 2]
    assert all((trial.folder / name).exists() for name in ("final/adapter_config.json", "hparams.json", "curves.png"))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("EN--Talks--TRAIN_0000000001.bin", lambda content: b"NOTLIT!" + content[7:], "bad header"),
        ("EN--Talks--TRAIN_0000000001.bin", lambda content: content[:-2], "too short"),
        ("EN--Talks--TRAIN_0000000000.bin", lambda content: b"", "too short"),
        (
            "EN--Talks--TRAIN_0000000000.bin",
            lambda content: content[:24] + b"\xff\x7f" + content[26:],
            "another tokenizer",
        ),
        ("tokenizer_config.json", lambda content: content.replace(b"<|im_end|>", b"</s>"), "another tokenizer"),
        ("lit_config.json", lambda content: content.replace(b"272", b"32000"), "another tokenizer"),
    ],
)
def test_damaged_or_foreign_data_exits_2(name, change, words, train, prepared, tmp_path):
    folder = shutil.copytree(prepared, tmp_path / "data")
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    message = train(data=folder, launch=refused)
    assert words in message and (name in message or name.endswith(".json"))


def test_a_language_that_matches_nothing_exits_2(train):
    assert "--language de matches no corpus" in train(language="de", launch=refused)
