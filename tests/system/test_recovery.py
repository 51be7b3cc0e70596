"""A run survives its owner's mistakes, and faults of the machine."""

import json
import os
import shutil

import pytest

from tests.harness import Job, refused, run
from tests.reference import BF16, assert_same_weights
from tests.resumable import RECIPES, assert_identical, starter
from tests.system.test_resume import at_call


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("name", RECIPES)
def test_a_rewind_changes_the_rate_and_the_dtype_once(name, model_of, pairs, tmp_path):
    start = starter(name, model_of, pairs | {"ranks": 1})
    flags = {"ranks": 1, "keep_checkpoints": 9}
    before = start(run, tmp_path, stop_after_steps=4, **flags).metrics
    flags |= {"learning_rate": 2e-4, "dtype": "bf16"}
    assert f"--output_dir {tmp_path} --rewind_to 4" in start(refused, tmp_path, **flags)
    assert "seed: was" in start(refused, tmp_path, rewind_to=2, seed=5, **flags)
    start(run, tmp_path, rewind_to=2, stop_after_steps=3, **flags)
    result = start(run, tmp_path, rewind_to=2, **flags)
    assert f"Resuming from {tmp_path / 'checkpoint-3'}" in result.output
    assert result.metrics[:3] == before[:3] and result.metrics[3]["train/lr"] == pytest.approx(
        before[3]["train/lr"] / 10
    )
    assert result.metrics[3]["train/loss"] == pytest.approx(before[3]["train/loss"], rel=5 * BF16["loss"])
    (rewind,) = json.loads((tmp_path / "run.json").read_text())["rewinds"]
    assert rewind["step"] == 2 and rewind["changes"]["learning_rate"] == [2e-3, 2e-4]
    assert sorted(os.listdir(tmp_path / "before-rewind-1")) == ["checkpoint-3", "checkpoint-4", "metrics.jsonl"]


@pytest.mark.parametrize("name", ["qlora_moe", "coder_sft"])
def test_a_mistyped_length_is_undone(name, model_of, pairs, tmp_path):
    start, flags = (
        starter(name, model_of, pairs),
        {"ranks": 1} | ({"lr_scheduler_type": "constant"} if "sft" in name else {}),
    )
    for stop in (2, 3):
        start(run, tmp_path / str(stop), max_steps=3000, stop_after_steps=stop, **flags)
    assert_same_weights(*(start(run, tmp_path / stop, max_steps=3, **flags) for stop in "23"), exact=True)


@pytest.mark.parametrize("file", ["checkpoint.json", "rank0-0.safetensors"])
def test_a_passing_read_error_touches_nothing(file, model_of, pairs, tmp_path):
    start = starter("coder_sft", model_of, pairs)
    start(run, tmp_path, stop_after_steps=3)
    before, stale = (
        listing(tmp_path),
        at_call("pathlib.Path.open", f"a[0].name == {file!r}", "raise OSError(116, 'Stale')"),
    )
    assert "Nothing was changed" in start(refused, tmp_path, before=stale) and listing(tmp_path) == before


@pytest.mark.parametrize("victim", ["run/checkpoint-2/rank0-0.safetensors", "model/model.safetensors"])
def test_no_result_is_made_of_damaged_or_changed_files(victim, model_of, pairs, tmp_path):
    model = shutil.copytree(model_of(), tmp_path / "model")
    start, flags = starter("lit_lora_pretrain", model_of, pairs), {"model": model, "ranks": 1, "keep_checkpoints": 9}
    flip = f"p = pathlib.Path({str(tmp_path / victim)!r}); p.write_bytes(p.read_bytes()[:-4] + b'flip')"
    hook = at_call(
        "common.run.TrainingRun.finish", "True", f"{flip}; a[0].notes['best_step'] = 2"
    )  # step 2 was the best
    assert "so no result was written" in start(refused, tmp_path / "run", before=hook, **flags)
    assert not (tmp_path / "run" / "final").exists() and not (tmp_path / "run" / "completed").exists()


def test_weights_can_be_read_as_the_umask_allows(model_of, pairs, tmp_path):
    starter("coder_sft", model_of, pairs)(run, tmp_path, max_steps=1, before="import os; os.umask(0o027)")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*/*.safetensors")} == {0o640}


def test_a_hung_rank_is_named_with_its_stack(model_of, pairs, tmp_path):
    start = starter("zero_lora", model_of, pairs)
    hang = at_call("common.run.TrainingRun.start_step", "a[1] == 3 and os.environ['RANK'] == '1'", "time.sleep(999)")
    output = start(Job, tmp_path, stall_minutes=0.05, before=hang).wait(1, seconds=100).output
    assert "It waits for rank 1." in output and "in hooked" in output.partition("The stack of rank 1")[2]
    # Exporting is no stall, and the flag is not part of the run's identity.
    slow = at_call("common.run.finish.describe_result", "True", "time.sleep(12)")
    assert_identical(start(run, tmp_path, stall_minutes=0.1, before=slow), start(run, tmp_path / "unbroken"))


def test_no_collective_with_a_time_limit_waits_for_a_download(model_of, pairs, tmp_path):
    slow_node = """
import datetime, functools, os, time, torch.distributed as dist, common.hub as hub
dist.init_process_group = functools.partial(dist.init_process_group, timeout=datetime.timedelta(seconds=8))
is_litgpt, waits = hub.is_litgpt, [12] * (os.environ["RANK"] == "1")
def download(folder):
    if waits and __import__("sys")._getframe(1).f_code.co_name == "weight_files":
        time.sleep(waits.pop())
    return is_litgpt(folder)
hub.is_litgpt = download
"""
    assert starter("zero_lora", model_of, pairs)(
        run, tmp_path, max_steps=1, stall_minutes=0.1, before=slow_node
    ).final.exists()


def test_small_mistakes_have_no_traceback(model_of, pairs, tmp_path):
    assert "no fp16 on this CPU" in starter("zero_lora-stage0", model_of, pairs)(refused, tmp_path / "a", dtype="fp16")
    assert starter("coder_sft", model_of, pairs)(run, tmp_path / "b", seed=2**40, max_steps=1).final.exists()
    (tmp_path / "flags.yaml").write_text("lora_targets: [[q_proj], v_proj]")
    assert "without nesting" in refused("qlora_moe", config=tmp_path / "flags.yaml")
