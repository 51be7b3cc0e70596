"""The runs, caches and results of every release open today, with their original commands."""

import json
import shutil

import pytest

from tests.harness import command
from tests.releases.record import record_order
from tests.releases.stored_runs import RECIPES, RELEASES, STORED, StoredRuns, runs_of

CASES = [
    pytest.param(release, name, marks=[pytest.mark.quick] if name in RECIPES else [])
    for release in RELEASES
    for name in runs_of(release)
]
ASKS_ONCE = "import io, sys; sys.stdin = io.StringIO('Hi')"


def score(work, result, *words):
    flags = {"data": "pairs.jsonl", "dtype": "fp32", "max_length": 256, "score": "none"}
    (work / "score.json").unlink(missing_ok=True)
    command("eval", result, *words, output="score.json", cwd=work, **flags)
    return json.loads((work / "score.json").read_text())


def folders_and_caches(work):
    return sorted({*work.glob("runs/*"), *work.glob("cache/*/*")} - {*work.glob("cache/bases/*")})


@pytest.mark.parametrize(("release", "name"), CASES)
def test_the_original_command_ends_the_run_as_the_release_did(release, name, tmp_path):
    stored = StoredRuns(release, tmp_path)
    before = folders_and_caches(tmp_path)
    result = stored.start(name)
    assert f"Resuming from {stored.runs[name]['folder']}/checkpoint-2" in result.output
    assert folders_and_caches(tmp_path) == before
    stored.assert_ends_as_released(name, result)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", ["qlora_moe", "coder_sft", "lit_lora_pretrain"])
def test_a_run_resumes_twice_and_without_its_caches(release, name, tmp_path):
    stored = StoredRuns(release, tmp_path)
    old_record = (stored.folder(name) / "run.json").read_bytes()
    shutil.rmtree(tmp_path / "cache")
    stored.start(name, stop_after_steps=3)
    stored.assert_ends_as_released(name, stored.start(name))  # from today's record
    assert (stored.folder(name) / "run.v1.json").read_bytes() == old_record


@pytest.mark.parametrize("killed_at", ["run.v1.json", "run.json", "plan.json"])
def test_a_migration_that_is_killed_loses_nothing(killed_at, tmp_path):
    stored = StoredRuns("c57419f", tmp_path)
    old_record = (stored.folder("qlora_moe") / "run.json").read_bytes()
    dies_before_renaming = f"""
import os, sys
def hook(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("/{killed_at}"):
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
"""
    stored.start("qlora_moe", before=dies_before_renaming, expect=-9)
    stored.assert_ends_as_released("qlora_moe", stored.start("qlora_moe"))
    assert (stored.folder("qlora_moe") / "run.v1.json").read_bytes() == old_record


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", RECIPES)
def test_a_finished_run_is_found_and_its_result_opens(release, name, tmp_path):
    stored = StoredRuns(release, tmp_path)
    shutil.rmtree(tmp_path / "runs")
    stored.unpack("finished")
    folder = stored.folder(name)
    assert "This run is finished" in stored.start(name).output
    command("chat", folder, max_new_tokens=4, before=ASKS_ONCE, cwd=tmp_path)
    if name == "eagle_draft":  # a draft has no score and no export
        return

    command("export", folder, format="merged", dtype="fp32", output_dir="merged", cwd=tmp_path)
    losses = []
    for result in (folder, "merged"):
        losses.append(score(tmp_path, result, "--unquantized")["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_checkpoint_whose_run_did_not_record_its_layers_opens(tmp_path):
    stored = StoredRuns("0e743ff", tmp_path)
    before = score(tmp_path, stored.folder("qlora_moe"), "--base")
    stored.start("qlora_moe", stop_after_steps=3)  # this records them
    (stored.folder("qlora_moe") / "trained_rows.bin").unlink()  # so that `eval` scores the same rows again
    assert before["loss"] != before["base"]["loss"]
    assert score(tmp_path, stored.folder("qlora_moe") / "checkpoint-2")["loss"] == pytest.approx(before["loss"])


def test_an_exported_adapter_opens_as_its_run_does(tmp_path):
    stored = StoredRuns("c57419f", tmp_path)
    stored.unpack("finished")
    results = (stored.folder("mix"), "exported")
    answers = [command("chat", result, max_new_tokens=4, before=ASKS_ONCE, cwd=tmp_path) for result in results]
    assert answers[0].splitlines()[-2:] == answers[1].splitlines()[-2:]


def test_a_run_keeps_its_own_targets_where_the_defaults_have_changed(tmp_path):
    stored = StoredRuns("0e743ff", tmp_path, "changed_")
    stored.start("qlora_moe", stop_after_steps=3)  # the second start reads today's record
    result = stored.start("qlora_moe")
    stored.assert_ends_as_released("qlora_moe", result)
    assert "x out_proj" not in result.output
    assert "x out_proj" in stored.start("qlora_moe", output_dir=tmp_path / "new").output


def test_a_run_keeps_the_defaults_that_it_really_had_and_a_new_one_gets_the_copys(tmp_path):
    stored = StoredRuns("8ebc158", tmp_path)
    for stop in (3, None):  # the second start reads today's record
        result = stored.start("new_defaults", stop_after_steps=stop)
        assert "Keeping this run's --train_on all; a new run would have last" in result.output
    stored.assert_ends_as_released("new_defaults", result)
    result = stored.start("new_defaults", output_dir=tmp_path / "new")
    assert "rsLoRA" in result.output
    assert "pairs.jsonl: 12 rows" in result.output


def test_without_its_cache_a_run_whose_rows_are_now_read_otherwise_stops(tmp_path):
    stored = StoredRuns("8ebc158", tmp_path)
    stored.start("tools", stop_after_steps=3)
    shutil.rmtree(tmp_path / "cache" / "tokens")
    assert "--accept other_rows" in stored.start("tools", expect=2).output
    result = stored.start("tools", accept="other_rows")
    assert result.series("train/tokens")[-1] != stored.runs["tools"]["metrics"][-1]["train/tokens"]


@pytest.mark.quick
def test_the_data_order():
    assert json.loads(json.dumps(record_order())) == json.loads((STORED / "0e743ff" / "order.json").read_text())
