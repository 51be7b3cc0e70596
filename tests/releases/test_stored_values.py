"""The release's data order, default folders, flags and signatures."""

import dataclasses
import importlib
import inspect
import json
import runpy
from pathlib import Path

import pytest

from common.parser import parse
from common.run.identity import default_folder
from tests.compat.record import record_order
from tests.compat.test_stored_runs import RECIPE_FOLDERS, RELEASED, RUNS


def stored(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def test_the_data_order():
    assert json.loads(json.dumps(record_order())) == stored("order")


def config_type(name, recipes):
    return runpy.run_path(str(RECIPE_FOLDERS[recipes] / f"{name}.py"))["Config"]


@pytest.mark.parametrize("recipes", RECIPE_FOLDERS)
@pytest.mark.parametrize("name", RUNS)
def test_default_folders(name, recipes):
    expected, own = [entry for entry in stored("folders") if entry[0] == name], config_type(name, recipes)
    assert expected
    for _, flags, rows_per_rank, folder in expected:
        assert default_folder(parse(own, flags.split()), Path(f"{name}.py"), rows_per_rank) == Path(folder)


@pytest.mark.parametrize("release", ["recipes", "8ebc158/recipes"])
@pytest.mark.parametrize("name", RUNS)
def test_flags_keep_their_names_and_defaults(name, release):
    today = {field.name: field for field in dataclasses.fields(config_type(name, "today"))}
    for field in dataclasses.fields(runpy.run_path(str(RELEASED / release / f"{name}.py"))["Config"]):
        assert today[field.name].default == field.default
        assert set(today[field.name].metadata["aliases"]) >= set(field.metadata["aliases"])


@pytest.mark.parametrize(
    ("release", "path"), [(name, path) for name in ("signatures", "8ebc158/signatures") for path in stored(name)]
)
def test_public_names_take_the_same_arguments(release, path):
    module = importlib.import_module(path)
    for name, parameters in stored(release)[path].items():
        owner, _, member = name.partition(".")
        value = getattr(getattr(module, owner), member) if member else getattr(module, owner)
        if parameters is None:
            continue
        released, today = parameters.split(), list(inspect.signature(value).parameters.values())
        names = [word.strip("*=") for word in released]
        placed = [own.name for own in today if own.kind != own.KEYWORD_ONLY or own.name in names]
        assert names == placed[: len(names)], name
        required = {own.name for own in today if own.default is own.empty and "VAR" not in own.kind.name}
        assert required <= set(released), name


def test_an_old_path_gives_todays_module():
    assert importlib.import_module("common.checkpoint.quantized") is importlib.import_module("fast_lm.ops.quantized")
