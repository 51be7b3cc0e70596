import copy
import math
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer

from common.data.batches import BatchSampler
from common.data.prepare import prepare_data
from common.flags import Flags
from tests import reference
from tests.harness import refused, run
from tests.reference import BF16, assert_same_run, chat_rows, stock_model
from tests.tiny import make_pairs, make_tokenizer, write_jsonl

STEPS, RATE = 4, 2e-3
MODES = {
    "full": {},
    "lora": {"lora_dim": 4, "lora_alpha": 8, "only_optimize_lora": False},
    "only": {"lora_dim": 4, "lora_alpha": 8},
}


@pytest.fixture(scope="module")
def train(model_of, pairs, tmp_path_factory):
    def train(launch=run, **flags):
        defaults = {"model": model_of(), "output_dir": tmp_path_factory.mktemp("run"), **pairs}
        return launch("zero_lora", **defaults | {"max_steps": STEPS, "learning_rate": RATE} | flags)

    return train


@pytest.fixture(scope="module")
def expected_of(train, model_of, pairs):
    made = {}

    def expected(mode, family="llama"):
        if (mode, family) not in made:
            model = stock_model(model_of(family))
            if mode != "full":
                start = load_file(
                    train(**MODES[mode], learning_rate=0, max_steps=1).folder / "checkpoint-1" / "rank0-0.safetensors"
                )
                get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
                for name, weight in model.named_parameters():
                    if "lora_A" in name:
                        weight.data.copy_(start[name.replace(".default.weight", "/weight")])
                    weight.requires_grad_("lora_" in name or (mode == "lora" and "base_layer" not in name))
            rates = [RATE * (1 + math.cos(math.pi * step / STEPS)) / 2 for step in range(STEPS)]
            steps = reference.steps_of(chat_rows(pairs["data"]), STEPS, seed=1234)
            made[mode, family] = reference.train(
                model, steps, chat_rows(pairs["eval_data"]), rates, 1.0, 0.01, False, (0.9, 0.95)
            )
        return made[mode, family]

    return expected


def assert_final_gives_the_reported_loss(result, pairs, tolerance=1e-4):
    loss = reference.mean_loss(stock_model(result.final), chat_rows(pairs["eval_data"])).item()
    assert loss == pytest.approx(result.series("eval/loss")[-1], rel=tolerance)
    assert math.exp(loss) == pytest.approx(result.series("eval/perplexity")[-1], rel=10 * tolerance)
    assert AutoTokenizer.from_pretrained(result.final).chat_template == make_tokenizer().chat_template


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("stage", range(4))
def test_every_stage_equals_the_reference(stage, offload, ranks, mode, train, expected_of, pairs):
    result = train(zero_stage=stage, offload=offload, ranks=ranks, **MODES[mode])
    assert_same_run(result, expected_of(mode))
    assert_final_gives_the_reported_loss(result, pairs)


@pytest.mark.parametrize(("stage", "mode"), [(0, "full"), (2, "only"), (3, "lora")])
def test_bf16_stays_close(stage, mode, train, expected_of, pairs):
    result = train(zero_stage=stage, ranks=2, dtype="bf16", **MODES[mode])
    assert_same_run(result, expected_of(mode), BF16)
    assert_final_gives_the_reported_loss(result, pairs, BF16["loss"])


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_moe_under_zero3_equals_the_reference(family, train, model_of, expected_of, pairs):
    result = train(model=model_of(family), zero_stage=3, ranks=2)
    assert_same_run(result, expected_of("full", family))
    assert_final_gives_the_reported_loss(result, pairs)


def test_ranks_that_pick_different_experts_do_not_hang(train, model_of, tmp_path):
    flags = {"model": model_of("mixtral", num_experts_per_tok=1), "lora_dim": 4, "eval_data": None, "eval_fraction": 0}
    flags["data"] = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [10, 20]}, {"input_ids": [100, 200]}])
    assert train(zero_stage=3, ranks=2, **flags).series("train/loss") == pytest.approx(
        train(**flags).series("train/loss"), rel=1e-4
    )


def test_zero3_partitions_as_it_loads_and_writes_shards(train, pairs):
    watch = """
import fast_lm.export.merged as export, fast_lm.model.load as load
export.SHARD_BYTES, tensor, seen = 100_000, load._Loader.tensor, []
def watched(self, name, module, leaf):
    assert all(getattr(*earlier).numel() == 0 for earlier in seen), "an earlier tensor is still whole"
    seen.append((module, leaf))
    return tensor(self, name, module, leaf)
load._Loader.tensor = watched
"""
    result = train(zero_stage=3, ranks=2, before=watch, **MODES["lora"])
    assert len(list(result.final.glob("model-*.safetensors"))) > 3
    assert_final_gives_the_reported_loss(result, pairs)


@pytest.mark.parametrize(
    ("family", "changes", "padded"),
    [
        ("gpt2", {"tie_word_embeddings": True, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, False),
        (
            "gemma2",
            {
                "head_dim": 16,
                "sliding_window": 8,
                "attn_logit_softcapping": 1.0,
                "final_logit_softcapping": 2.0,
                "query_pre_attn_scalar": 4,
            },
            False,
        ),
        ("cohere", {"logit_scale": 0.5}, False),
        ("phi", {}, False),
        ("bloom", {"tie_word_embeddings": True}, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_architectures_equal_the_reference(family, changes, padded, train, model_of, pairs):
    folder = model_of(family, **copy.deepcopy(changes))
    result = train(model=folder, micro_batch_size=4, lr_scheduler_type="constant")
    steps = reference.steps_of(chat_rows(pairs["data"]), STEPS, seed=1234)
    expected = reference.train(
        stock_model(folder), steps, chat_rows(pairs["eval_data"]), [RATE] * STEPS, 1.0, 0.01, False, (0.9, 0.95)
    )
    assert_same_run(result, expected)
    assert ("padded batches" in result.output) == padded
    assert_final_gives_the_reported_loss(result, pairs)


def open_data(model, data, **flags):
    flags = Flags(model=str(model), data=str(data), eval_fraction=0, **flags)
    return prepare_data(flags, make_tokenizer(), partition_tokens=150)


def write_jllm(folder, rows, sizes, repartitioned=False, with_labels=True, width=80):
    name, first = "0123456789abcdef01" if repartitioned else "chat", 0
    for number, size in enumerate(sizes):
        partition = folder / (f"{name}-part-{number:05d}" if repartitioned else name)
        partition.mkdir(parents=True, exist_ok=True)
        columns = {
            column: pa.array(
                [row[index] + [0] * (width - len(row[index])) for row in rows[first : first + size]],
                pa.list_(pa.int32()),
            )
            for index, column in enumerate(["input_ids", "labels"][: 1 + with_labels])
        }
        pq.write_table(pa.table(columns), partition / f"chat-{number:05d}.gzip.parquet", compression="gzip")
        first += size
    (folder / f".{name}.crc").write_text(f"{first}\t{width}" if repartitioned else f"{first} {width} {max(sizes)} 2")
    return folder


@pytest.mark.parametrize("repartitioned", [False, True])
@pytest.mark.parametrize("with_labels", [False, True])
def test_jllm_caches_give_the_right_tokens(repartitioned, with_labels, model_of, tmp_path):
    rows = [([5, 6, 0, 7 + n, 1], [-100, -100, 0, 7 + n, 1]) for n in range(5)] + [([9] * 80, [-100] + [9] * 79)]
    data = open_data(model_of(), write_jllm(tmp_path, rows, [4, 2], repartitioned, with_labels))
    expected = rows if with_labels else [(ids, [-100, *ids[1:]]) for ids, _ in rows]
    assert [(row.input_ids.tolist(), row.labels.tolist()) for row in data.train] == expected


def test_a_jllm_cache_trains_like_its_raw_rows(train, expected_of, pairs, tmp_path):
    assert_same_run(train(data=write_jllm(tmp_path, chat_rows(pairs["data"]), [10]), ranks=2), expected_of("full"))


@pytest.mark.parametrize("sizes", [[1, 9, 3], [13], [1] * 13])
def test_every_row_is_seen_once_an_epoch_with_one_partition_in_memory(sizes, model_of, tmp_path):
    rows = open_data(model_of(), write_jllm(tmp_path, [([5, 10 + n], [-100, 10 + n]) for n in range(13)], sizes)).train
    before, sampler, epochs = sorted(tmp_path.rglob("*")), BatchSampler(rows, 0, 4, 4, 2, None), []
    for first in (1, 5):
        epochs.append([int(row.labels[1]) for step in range(first, first + 4) for row in sampler.rows(step)])
        assert Counter(epochs[-1]) == Counter(range(10, 23))
        assert len({path for partition in rows.partitions for path in partition.loaded}) == 1
    assert epochs[0] != epochs[1] and sorted(tmp_path.rglob("*")) == before


def test_raw_chats_and_text_become_partitions_once(model_of, tmp_path, capsys):
    text = "".join(f"Line {number} of a long book.\n" for number in range(60)).strip()
    (tmp_path / "book.txt").write_text(text)
    for raw in (write_jsonl(tmp_path / "chats.jsonl", make_pairs(30)), tmp_path / "book.txt"):
        flags = {"cache_dir": str(tmp_path / raw.stem), "max_length": 100}
        first, again = (open_data(model_of(), raw, **flags) for _ in range(2))
        assert capsys.readouterr().out.count("Wrote the token cache") == 1
        assert len(list((tmp_path / raw.stem).glob("tokens/*/*.parquet"))) > 3 and len(first.train) == len(again.train)
    predicted = np.concatenate([row.labels[1:] for row in first.train])
    assert make_tokenizer().decode(predicted) == text[1:] + "<|im_end|>"


@pytest.mark.parametrize("damage", ["truncated", "missing"])
@pytest.mark.parametrize("kind", ["ours", "jllm"])
def test_a_damaged_partition_is_built_again_or_stops_every_rank(kind, damage, train, pairs, tmp_path):
    flags = {"cache_dir": tmp_path, "partition_tokens": 150}
    if kind == "jllm":
        flags["data"] = write_jllm(tmp_path / "jllm", chat_rows(pairs["data"]), [4, 4, 2])
    train(dry_run=True, **flags)
    victim = next(tmp_path.rglob("*-00001*.parquet"))
    victim.write_bytes(victim.read_bytes()[:-20]) if damage == "truncated" else victim.unlink()
    if kind == "ours":
        assert f"is built again, since {victim.name}" in train(ranks=2, **flags).output
    else:
        assert train(launch=refused, ranks=2, **flags).count(victim.name) == 2


def test_the_original_flags(model_of, pairs, tmp_path):
    shutil.copy(pairs["data"], tmp_path / "dataset0.jsonl")
    words = (
        "--train_data dataset0.jsonl --seq_length 128 --lora_dim 8 --lora_module_name self_attn --only_optimize_lora"
    )
    run("zero_lora", *words.split(), "--steps_per_print", 3, "--local_rank=0", model=model_of(), cwd=tmp_path)
    (final,) = tmp_path.glob("runs/zero_lora-*/final")
    base, tuned = (load_file(folder / "model.safetensors") for folder in (model_of(), final))
    assert {key for key in base if not torch.equal(base[key].to(tuned[key].dtype), tuned[key])} == {
        key for key in base if "self_attn" in key
    }
