"""A run starts from the right state however it starts, and a result means the same wherever it lies."""

import json
import shutil

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from common import UserError
from common.checkpoint import Checkpoint
from llm_recipes import new
from tests.harness import command, refused, run
from tests.tiny import make_tokenizer

SYSTEM = "/think less ```\n# Title"
FULL_DISK = "import resource, signal; signal.signal(25, signal.SIG_IGN); resource.setrlimit(1, (20_000, 20_000))"


@pytest.fixture(scope="module")
def train(model_of, pairs):
    def train(folder, *words, launch=run, **flags):
        defaults = {"model": model_of(), "max_steps": 2, "learning_rate": 0.01, "modules_to_save": "none", **pairs}
        return launch("coder_sft", "--use_lora", *words, output_dir=folder, **defaults | flags)

    return train


@pytest.fixture(scope="module")
def first(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("first"), system_prompt=SYSTEM, bits=4)


@pytest.fixture
def loss_of(pairs, tmp_path):
    def loss_of(path):
        command("eval", path, data=pairs["eval_data"], output=tmp_path / "scores.json")
        return json.loads((tmp_path / "scores.json").read_text())["loss"]

    return loss_of


def damage(folder):
    (path,) = folder.glob("checkpoint-*/*.safetensors")
    path.write_bytes(path.read_bytes()[:-7])


def test_a_second_stage_whose_only_checkpoint_is_damaged_starts_from_the_first(train, first, tmp_path):
    train(tmp_path, init_adapter=first.folder, bits=4, stop_after_steps=1)
    damage(tmp_path)
    result = train(tmp_path, init_adapter=first.folder, bits=4)
    assert result.series("eval/loss")[0] == pytest.approx(first.series("eval/loss")[-1], rel=1e-5)


def test_a_copy_a_link_and_an_export_under_any_name_keep_their_settings(train, first, loss_of, tmp_path):
    shutil.copytree(first.final, tmp_path / "copy")
    (tmp_path / "link").symlink_to(first.final)
    command("export", tmp_path / "copy", format="peft", output_dir=tmp_path / "out" / "final")
    for name in ("copy", "link", "out/final"):
        assert loss_of(tmp_path / name) == pytest.approx(first.series("eval/loss")[-1], rel=1e-5), name
    assert str(first.folder.parent) not in (tmp_path / "copy" / "llm_recipes.json").read_text()

    command("export", first.folder, format="merged", output_dir=tmp_path / "merged")
    train(tmp_path / "further", "--dry_run", model=tmp_path / "merged")
    row = json.loads((tmp_path / "further" / "preview.jsonl").read_text().splitlines()[0])
    assert SYSTEM in make_tokenizer().decode(row["input_ids"])


def test_the_card_has_no_system_prompt_and_no_path(first):
    card = (first.final / "README.md").read_text()
    assert "--system_prompt" in card
    assert SYSTEM not in card
    assert str(first.folder.parent) not in card


def test_an_earlier_result_of_a_longer_run_keeps_its_own_card(train, tmp_path):
    short = train(tmp_path / "run").series("eval/loss")[-1]
    train(tmp_path / "run", max_steps=3)
    command("export", tmp_path / "run" / "final-2", format="peft", output_dir=tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "2 steps" in card and f"to {short:.4f}" in card and "--max_steps 2" in card


def test_a_new_token_starts_from_its_trained_pieces_in_a_second_stage(train, tmp_path):
    earlier = train(tmp_path / "first", modules_to_save="embed_tokens,lm_head")
    flags = {"init_adapter": earlier.folder, "add_tokens": "<one>", "learning_rate": 0, "modules_to_save": None}
    train(tmp_path / "second", **flags)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        rows = Checkpoint(tmp_path / "second" / "checkpoint-2").read(name)
        torch.testing.assert_close(rows[len(make_tokenizer())], rows[make_tokenizer().encode("<one>")].mean(0))


def test_on_a_full_disk_fewer_checkpoints_make_room_and_a_failed_save_takes_none(train, first, tmp_path):
    train(tmp_path / "run", max_steps=5, save_steps=1, stop_after_steps=3)
    output = train(tmp_path / "run", max_steps=5, keep_checkpoints=1, before=FULL_DISK, launch=refused)
    assert "disk is full" in output
    assert [path.name for path in (tmp_path / "run").glob("*checkpoint*")] == ["checkpoint-3"]
    output = command("export", first.folder, format="merged", output_dir=tmp_path / "out", before=FULL_DISK, expect=2)
    assert "disk is full" in output and "checkpoint" not in output


def test_a_resume_with_another_teacher_is_refused(model_of, pairs, tmp_path):
    teacher = shutil.copytree(model_of(), tmp_path / "teacher")
    new.copy_recipe("qlora_moe", str(tmp_path / "mine"), "distill")
    flags = {"model": model_of(), "teacher": teacher, "output_dir": tmp_path / "run", "max_steps": 3, **pairs}
    run(tmp_path / "mine.py", stop_after_steps=1, **flags)
    tensors = load_file(teacher / "model.safetensors")
    save_file(tensors | {"lm_head.weight": -tensors["lm_head.weight"]}, teacher / "model.safetensors")
    assert "teacher has changed since this run began" in refused(tmp_path / "mine.py", **flags)


def test_no_command_writes_over_its_input_or_finds_out_too_late(first, pairs, tmp_path):
    data = shutil.copy(pairs["eval_data"], tmp_path)
    for output, words in ((data, "inputs"), (tmp_path, "is a folder"), (first.folder / "run.json", "inputs")):
        assert words in command("eval", first.folder, data=data, output=output, expect=2)
    assert "picture" in command("compare", first.folder, first.folder, output=data, expect=2)
    assert (tmp_path / "eval.jsonl").read_bytes() == pairs["eval_data"].read_bytes()
    with FileLock(tmp_path / ".out.lock"):
        assert "Another export" in command("export", first.folder, format="peft", output_dir=tmp_path / "out", expect=2)


def test_compare_gives_the_loss_of_the_best_step_and_that_flag_needs_an_evaluation(train, first, tmp_path):
    flags = {"eval_steps": 1, "max_steps": 3, "learning_rate": 0.001, "greater_is_better": True}
    result = train(tmp_path / "best", "--load_best_model_at_end", **flags)
    output = command("compare", result.folder, first.folder, output=tmp_path / "curves.png")
    assert f"{result.series('eval/loss')[1]:.4f} (step 1)" in output
    words = ["--load_best_model_at_end", "--eval_strategy", "no"]
    assert "needs held-out rows" in train(tmp_path / "none", *words, launch=refused)


@pytest.mark.parametrize("name", ["peft", "tokenizers", "fast_lm"])
def test_a_copy_cannot_have_the_name_of_a_library(name, tmp_path):
    with pytest.raises(UserError, match="no Python module has"):
        new.copy_recipe("qlora_moe", str(tmp_path / name))


def test_a_merge_says_that_a_head_of_its_own_is_not_tied(train, model_of, tmp_path):
    base = shutil.copytree(model_of(), tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    command("merge", train(tmp_path / "run", model=base).folder)
    assert json.loads((tmp_path / "run" / "merged" / "config.json").read_text())["tie_word_embeddings"] is False


def test_a_warm_start_of_a_draft_survives_a_damaged_checkpoint_and_says_what_counts(model_of, pairs, tmp_path):
    flags = {"model": model_of(num_hidden_layers=8), "max_steps": 2, "ttt_steps": 2, "learning_rate": 0.01, **pairs}
    cold = run("eagle_draft", output_dir=tmp_path / "cold", draft_vocab_size=160, **flags)
    assert 0 < cold.series("eval/in_vocabulary")[0] < 1 and "of the positions count" in cold.output
    warm = flags | {"output_dir": tmp_path / "warm", "init_draft": cold.folder}
    assert "160 tokens cover" in run("eagle_draft", stop_after_steps=1, **warm).output
    damage(tmp_path / "warm")
    assert run("eagle_draft", **warm).series("eval/loss")[0] == pytest.approx(cold.series("eval/loss")[-1], rel=1e-5)
    run("eagle_draft", output_dir=tmp_path / "cold", draft_vocab_size=160, **flags | {"max_steps": 3})
    assert "has changed since this run began" in run("eagle_draft", **warm).output
    assert "would learn nothing" in refused("eagle_draft", output_dir=tmp_path / "none", draft_vocab_size=1, **flags)
