"""Run folders, checkpoints and caches that the release wrote go on, under today's recipes and under a user's copies."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.harness import ROOT, run
from tests.reference import assert_same_weights

RELEASED = Path(__file__).parent / "released"
RUNS = json.loads((RELEASED / "runs.json").read_text())
RECIPE_FOLDERS = {"today": ROOT / "recipes", "copy": RELEASED / "recipes"}


def unpack(folder, prefix=""):
    with tarfile.open(RELEASED / f"{prefix}half_finished.tar.xz") as archive:
        archive.extractall(folder, filter="data")


REUSED = "cache/[!b]*/*"  # all but bases/, in which a result notes where its base is


def assert_ends_as_released(name, result, folder, prefix=""):
    stored = json.loads((RELEASED / f"{prefix}runs.json").read_text())[name]
    result.folder = folder / stored["folder"]
    for found, expected in zip(result.metrics, stored["metrics"], strict=True):
        # The estimate of a draft's acceptance is a report, not a result.
        compared = expected.keys() - {"train/seconds", "test/acceptance_length"}
        assert {key: found[key] for key in compared} == pytest.approx({key: expected[key] for key in compared}, 1e-4)
    results = load_file(RELEASED / f"{prefix}results.safetensors").items()
    assert_same_weights(result, {key.partition("/")[2]: value for key, value in results if key.startswith(f"{name}/")})


@pytest.mark.parametrize("recipes", RECIPE_FOLDERS)
@pytest.mark.parametrize("name", RUNS)
def test_the_original_command_ends_the_run_as_the_release_did(name, recipes, tmp_path):
    unpack(tmp_path)
    before = sorted([*tmp_path.glob("runs/*"), *tmp_path.glob(REUSED)])
    result = run(RECIPE_FOLDERS[recipes] / f"{name}.py", *RUNS[name]["flags"].split(), cwd=tmp_path, released=True)
    assert f"Going on from {RUNS[name]['folder']}/checkpoint-2" in result.output
    assert sorted([*tmp_path.glob("runs/*"), *tmp_path.glob(REUSED)]) == before
    assert_ends_as_released(name, result, tmp_path)


@pytest.mark.parametrize("name", RUNS)
def test_a_released_recipe_trains_from_nothing_as_it_did(name, tmp_path):
    unpack(tmp_path)
    (tmp_path / "runs").rename(tmp_path / "put aside")
    result = run(RELEASED / "recipes" / f"{name}.py", *RUNS[name]["flags"].split(), cwd=tmp_path, released=True)
    assert f"Starting in {RUNS[name]['folder']}" in result.output
    assert_ends_as_released(name, result, tmp_path)


def test_in_a_released_copy_log_step_polls_signals(tmp_path):
    unpack(tmp_path)
    source = (RELEASED / "recipes" / "qlora_moe.py").read_text()
    signalled = "__import__('signal').raise_signal(15); run.log_step("
    (tmp_path / "qlora_moe.py").write_text(source.replace("run.log_step(", signalled))
    result = run(tmp_path / "qlora_moe.py", *RUNS["qlora_moe"]["flags"].split(), cwd=tmp_path, released=True)
    assert "Stopped and saved after step 3" in result.output


def test_a_run_keeps_its_own_targets_where_the_defaults_have_changed(tmp_path):
    unpack(tmp_path, "changed_")
    flags = json.loads((RELEASED / "changed_runs.json").read_text())["qlora_moe"]["flags"].split()
    run("qlora_moe", *flags, stop_after_steps=3, cwd=tmp_path, released=True)  # the second start reads today's record
    result = run("qlora_moe", *flags, cwd=tmp_path, released=True)
    assert_ends_as_released("qlora_moe", result, tmp_path, "changed_")
    assert "x out_proj" not in result.output
    assert "x out_proj" in run("qlora_moe", *flags, output_dir=tmp_path / "new", cwd=tmp_path, released=True).output


@pytest.fixture
def misread(tmp_path):
    """A stored run whose cache holds a row that today's reading does not give, as the release's could."""
    unpack(tmp_path)
    drops_a_row = (
        "from common.data.sources import Source; import itertools; records = Source.records\n"
        "Source.records = lambda *args: itertools.islice(records(*args), 1, None)"
    )
    return lambda launch: launch(
        "qlora_moe", *RUNS["qlora_moe"]["flags"].split(), cwd=tmp_path, released=True, before=drops_a_row
    )


def test_a_run_goes_on_from_its_cache_where_todays_reading_differs(misread, tmp_path):
    result = misread(run)
    assert "differs from this run's token cache" in result.output
    assert_ends_as_released("qlora_moe", result, tmp_path)


def test_without_its_cache_a_run_goes_on_with_todays_rows_and_warns(misread, tmp_path):
    shutil.rmtree(tmp_path / "cache" / "tokens")
    output = misread(run).output
    assert "is gone, and it goes on with other rows" in output and "Going on from" in output
