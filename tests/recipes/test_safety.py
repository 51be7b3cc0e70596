"""No step is lost, no file is overwritten, and a run resumes only as itself."""

import json
import shutil

import pytest

from tests.harness import ROOT, command, refused, run
from tests.reference import assert_same_weights
from tests.resumable import RECIPES, starter

FAILS_AFTER_TRAINING = """
import common.run.evaluate as module
batches, calls = module.make_micro_batches, []
def failing(*arguments):
    calls.append(1)
    if len(calls) > 1:
        raise RuntimeError("injected")
    return batches(*arguments)
module.make_micro_batches = failing
"""


@pytest.mark.parametrize("name", RECIPES)
def test_an_error_in_an_evaluation_loses_no_step(name, model_of, pairs, tmp_path):
    start, flags = starter(name, model_of, pairs), {"ranks": 1, "max_steps": 2, "save_steps": 9, "eval_steps": 9}
    output = start(run, tmp_path / "run", before=FAILS_AFTER_TRAINING, expect=1, **flags).output
    step = 1 if name == "lit_lora_pretrain" else 2  # it evaluates after its first step
    assert f"Step {step} is saved" in output
    result = start(run, tmp_path / "run", **flags)
    assert f"checkpoint-{step}" in result.output
    assert_same_weights(result, start(run, tmp_path / "plain", **flags), exact=True)


def test_a_score_that_fails_late_loses_no_step_and_no_answer(model_of, pairs, tmp_path):
    script = tmp_path / "score.py"
    script.write_text("calls = []\ndef late(*row):\n    calls.append(1)\n    return 1 / (3 - len(calls))\n")
    flags = pairs | {"model": model_of(), "output_dir": tmp_path / "run", "max_steps": 2, "eval_steps": 9}
    flags |= {"eval_score": f"{script}:late", "eval_samples": 2, "ranks": 2}
    output = refused("qlora_moe", **flags)
    assert "ZeroDivisionError" in output
    assert "Step 2 is saved" in output
    assert "Done: 2 steps" in run("qlora_moe", **flags).output

    words = ["eval", tmp_path / "run", "--data", pairs["eval_data"], "--score", f"{script}:late", "--max_new_tokens", 2]
    assert "would be lost" in command(*words, output=script, expect=2)
    command(*words, output=tmp_path / "scores.json", expect=2)
    assert len(json.loads((tmp_path / "scores.json").read_text())["samples"]) == 3


def test_an_edited_copy_is_another_run_unless_only_comments_changed(model_of, pairs, tmp_path):
    source, copy = (ROOT / "recipes" / "qlora_moe.py").read_text(), tmp_path / "mine.py"
    flags = pairs | {"model": model_of(), "max_steps": 9, "cwd": tmp_path}
    copy.write_text(source)
    run(copy, stop_after_steps=1, **flags)
    (first,) = tmp_path.glob("runs/*")
    copy.write_text(source.replace("# EDIT", "# mine").replace("The loop without", "My loop without"))
    assert "Resuming" in run(copy, stop_after_steps=2, **flags).output

    copy.write_text(source.replace("loss = token_losses.sum()", "loss = -token_losses.sum()"))
    assert "--accept edited_recipe" in refused(copy, output_dir=first, **flags)
    assert "Starting" in run(copy, stop_after_steps=1, **flags).output
    assert len(list(tmp_path.glob("runs/*"))) == 2
    assert "checkpoint-2" in run(copy, output_dir=first, accept="edited_recipe", stop_after_steps=3, **flags).output
    assert len(json.loads((first / "run.json").read_text())["starts"]) == 3


def test_an_adapter_on_other_weights_of_the_same_name_is_refused(model_of, pairs, tmp_path):
    run("qlora_moe", model=shutil.copytree(model_of(), tmp_path / "a" / "base"), output_dir=tmp_path / "first", **pairs)
    other = shutil.copytree(model_of(initializer_range=0.05), tmp_path / "b" / "base")
    flags = pairs | {"init_adapter": tmp_path / "first", "output_dir": tmp_path / "second", "max_steps": 1}
    assert "--accept other_base" in refused("qlora_moe", model=other, **flags)


@pytest.mark.parametrize(("name", "dry_run"), [("plan.json", False), ("preview.jsonl", True)])
def test_a_users_file_is_never_replaced(name, dry_run, model_of, pairs, tmp_path):
    for own in (name, ".partial-notes"):
        (tmp_path / own).write_text("mine")
    flags = pairs | {"model": model_of(), "output_dir": tmp_path, "max_steps": 1}
    assert "would be replaced" in refused("qlora_moe", dry_run=dry_run, **flags)
    assert (tmp_path / name).read_text() == "mine"
    (tmp_path / name).unlink()
    run("qlora_moe", **flags)
    assert (tmp_path / ".partial-notes").exists()


@pytest.mark.parametrize(
    "small",
    [
        "import shutil, types; shutil.disk_usage = lambda path: types.SimpleNamespace(free=1000)",
        "import psutil, types; psutil.virtual_memory = lambda: types.SimpleNamespace(total=1000)",
    ],
    ids=["disk", "memory"],
)
def test_a_run_without_room_stops_before_it_starts(small, model_of, pairs, tmp_path):
    output = refused("coder_sft", model=model_of(), output_dir=tmp_path / "run", before=small, **pairs)
    assert "--accept no_room" in output
    assert not (tmp_path / "run").exists()


def test_one_process_listens_only_on_loopback_and_avoids_cudnn_attention(model_of, pairs, tmp_path):
    spy = """
import common.run, psutil, torch
finish = common.run.TrainingRun.finish
def listing(*arguments, **named):
    print("listens on", sorted({c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}))
    print("cuDNN", torch.backends.cuda.cudnn_sdp_enabled())
    finish(*arguments, **named)
common.run.TrainingRun.finish = listing
"""
    output = run("zero_lora", model=model_of(), output_dir=tmp_path, max_steps=1, before=spy, **pairs).output
    assert "listens on ['127.0.0.1']" in output
    assert "cuDNN False" in output


def test_a_plan_for_ranks_that_share_short_rows(model_of, pairs, tmp_path):
    assert run("qlora_moe", "--dry_run", model=model_of(), output_dir=tmp_path, sp_size=2, plan_gpus=2, **pairs).plan
