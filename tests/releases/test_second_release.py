"""What 8ebc158 wrote goes on, under today's recipes and examples and under a user's copies of that release."""

import json
import re
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch
from safetensors.torch import load_file

from llm_recipes import new
from tests.compat.record_second import EXAMPLES, RELEASED, with_new_defaults
from tests.harness import ROOT, run
from tests.reference import assert_same_weights, stock_model, with_adapter

RUNS = json.loads((RELEASED / "runs.json").read_text())


@pytest.fixture
def work(tmp_path):
    with tarfile.open(RELEASED / "half_finished.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    follow_move(tmp_path, "**/run.json")
    return tmp_path


def follow_move(work, pattern):
    """The release names a local base model by its absolute path, which lay in the folder of the recording."""
    for path in work.glob(pattern):
        path.write_text(re.sub(r'"/[^"]*/(moe|llama)"', lambda old: json.dumps(str(work / old[1])), path.read_text()))


def recipe_of(name, version, folder):
    """The file that a stored run's command names: a copy of the release, or its like of today."""
    recipe = RUNS[name]["recipe"]
    recipes = RELEASED / "recipes" if version == "copy" else ROOT / "recipes"
    path = folder / f"{recipe}.py"
    if recipe == "new_defaults":
        path.write_text(with_new_defaults((recipes / "qlora_moe.py").read_text()))
    elif recipe in EXAMPLES and version == "today":
        assert new.main("qlora_moe", str(path), recipe) is None
    else:
        path = recipes / path.name
    return path


def start(name, version, folder, launch=run, **flags):
    recipe = recipe_of(name, version, folder)
    result = launch(recipe, *RUNS[name]["flags"].split(), cwd=folder, released=True, **flags)
    if launch is run:
        result.folder = folder / RUNS[name]["folder"]
    return result


def assert_ends_as_released(name, result):
    for found, expected in zip(result.metrics, RUNS[name]["metrics"], strict=True):
        compared = expected.keys() - {"train/seconds"}
        expected = {key: expected[key] for key in compared}
        assert {key: found[key] for key in compared} == pytest.approx(expected, rel=1e-4, abs=1e-6)
    results = load_file(RELEASED / "results.safetensors").items()
    assert_same_weights(result, {key.partition("/")[2]: value for key, value in results if key.startswith(f"{name}/")})


@pytest.mark.parametrize("version", ["today", "copy"])
@pytest.mark.parametrize("name", RUNS)
def test_the_original_command_ends_the_run_as_the_release_did(name, version, work):
    caches = sorted(work.glob("cache/*/*"))
    result = start(name, version, work)
    assert f"Going on from {RUNS[name]['folder']}/checkpoint-2" in result.output
    assert sorted(set(work.glob("cache/*/*")) - set(work.glob("cache/bases/*"))) == caches
    assert ("as its reference, and keeps it" in result.output) == (version == "today" and name in ("dpo", "distill"))
    assert_ends_as_released(name, result)


def test_a_run_whose_rows_are_now_read_otherwise_says_so_with_its_cache_and_without(work):
    assert "differs from this run's token cache" in start("tools", "today", work, stop_after_steps=3).output
    shutil.rmtree(work / "cache" / "tokens")
    result = start("tools", "today", work)
    assert "is gone, so it goes on with today's reading" in result.output and "checkpoint-3" in result.output
    assert result.series("train/tokens")[-1] != RUNS["tools"]["metrics"][-1]["train/tokens"]


@pytest.mark.parametrize("name", [name for name in RUNS if name not in ("tools", "new_defaults")])
def test_a_released_copy_trains_from_nothing_as_it_did(name, work):
    (work / "runs").rename(work / "put aside")
    follow_move(work, "first/final/adapter_config.json")
    result = start(name, "copy", work)
    assert f"Starting in {RUNS[name]['folder']}" in result.output
    assert_ends_as_released(name, result)


@pytest.mark.parametrize("version", ["today", "copy"])
def test_a_run_keeps_the_defaults_that_it_really_had_and_a_new_one_gets_the_copys(version, work):
    for stop in (3, None):  # the second start reads today's record
        result = start("new_defaults", version, work, stop_after_steps=stop)
        assert "It keeps the values" in result.output and "--train_on all, --use_rslora False" in result.output
    assert_ends_as_released("new_defaults", result)
    result = start("new_defaults", version, work, output_dir=work / "new")
    assert "rsLoRA" in result.output and "pairs.jsonl: 12 rows" in result.output and "sample" not in result.output


def test_the_released_commands_and_paths_work_without_their_files(work):
    for words in (["common.tools", "--help"], ["common.tools.merge", "--help"]):
        assert "llm-recipes" in subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True).stdout
    assert not list(ROOT.glob("common/tools/*.py"))


def test_the_released_chat_load_gives_a_merged_model(work):
    from common.tools.chat import load

    from common.flags import Flags

    model = load(Flags(model=str(work / "moe"), dtype="fp32"), work / "first" / "final")
    expected = with_adapter(stock_model(work / "moe"), work / "first" / "final").merge_and_unload()
    assert not [name for name in model.state_dict() if "lora" in name]
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
