"""Run folders, checkpoints and caches that the release wrote go on, under today's recipes and under a user's copies."""

import json
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.harness import ROOT, run
from tests.reference import assert_same_weights

RELEASED = Path(__file__).parent / "released"
RUNS = json.loads((RELEASED / "runs.json").read_text())
RECIPE_FOLDERS = {"today": ROOT / "recipes", "copy": RELEASED / "recipes"}


def unpack(folder):
    with tarfile.open(RELEASED / "half_finished.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def assert_ends_as_released(name, result, folder):
    result.folder = folder / RUNS[name]["folder"]
    assert len(result.metrics) == len(RUNS[name]["metrics"])
    for found, expected in zip(result.metrics, RUNS[name]["metrics"], strict=True):
        # The estimate of a draft's acceptance is a report, not a result.
        compared = expected.keys() - {"train/seconds", "test/acceptance_length"}
        assert {key: found[key] for key in compared} == pytest.approx({key: expected[key] for key in compared}, 1e-4)
    results = load_file(RELEASED / "results.safetensors").items()
    assert_same_weights(result, {key.partition("/")[2]: value for key, value in results if key.startswith(f"{name}/")})


@pytest.mark.parametrize("recipes", RECIPE_FOLDERS)
@pytest.mark.parametrize("name", RUNS)
def test_the_original_command_ends_the_run_as_the_release_did(name, recipes, tmp_path):
    unpack(tmp_path)
    before = sorted([*tmp_path.glob("runs/*"), *tmp_path.glob("cache/*/*")])
    result = run(
        RECIPE_FOLDERS[recipes] / f"{name}.py", *RUNS[name]["flags"].split(), cwd=tmp_path, released=recipes == "copy"
    )
    assert f"Going on from {RUNS[name]['folder']}/checkpoint-2" in result.output
    assert sorted([*tmp_path.glob("runs/*"), *tmp_path.glob("cache/*/*")]) == before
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
