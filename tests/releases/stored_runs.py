"""Unpacks the runs that the releases stored, and starts them again."""

import json
import re
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

from llm_recipes import new
from tests.harness import ROOT, Job
from tests.reference import assert_same_weights
from tests.releases.record_third import COPIES

STORED = Path(__file__).parent / "stored"
RELEASES = ("0e743ff", "8ebc158", "c57419f")
RECIPES = sorted(path.stem for path in ROOT.glob("recipes/*.py"))
NOT_RESULTS = {"train/seconds", "train/tokens_per_second", "train/peak_memory_gb", "test/acceptance_length"}
# What a user added to a copy of qlora_moe. 8ebc158 ignored these defaults.
NEW_DEFAULTS = {
    "8ebc158": {"data: str | None": "pairs.jsonl", "train_on: str": "last", "use_rslora: bool": True},
    "c57419f": {"data: str | None": "pairs.jsonl", "train_on: str": "last"},
}


class StoredRuns:
    """A release's runs after 2 of their steps, unpacked in `work`."""

    def __init__(self, release, work, prefix=""):
        self.release, self.work, self.prefix = release, work, prefix
        self.runs = runs_of(release, prefix)
        self.unpack("half_finished")

    def unpack(self, name):
        with tarfile.open(STORED / self.release / f"{self.prefix}{name}.tar.xz") as archive:
            archive.extractall(self.work, filter="data")
        # Records name a local base model by its absolute path, which lay in the folder of the recording.
        for path in [*self.work.glob("**/run.json"), *self.work.glob("**/adapter_config.json")]:
            moved = re.sub(r'"/[^"]*/(moe|llama|small|wide)"', lambda old: f'"{self.work / old[1]}"', path.read_text())
            path.write_text(moved)

    def folder(self, name):
        return self.work / self.runs[name]["folder"]

    def todays_recipe(self, name):
        """Today's version of the file that the run's command names."""
        recipe = self.runs[name].get("recipe", name)
        path = self.work / f"{recipe}.py"
        if recipe in RECIPES:
            return ROOT / "recipes" / path.name
        if not path.exists():
            source, edit = COPIES[recipe]
            new.copy_recipe(source, str(path), edit)
            if recipe == "new_defaults":
                lines = [f"    {field} = flag({value!r})\n" for field, value in NEW_DEFAULTS[self.release].items()]
                path.write_text(path.read_text().replace("    lora_r: ", "".join(lines) + "    lora_r: ", 1))
        return path

    def users_copy(self, name):
        """The file that the run began with."""
        (source,) = self.folder(name).glob("src/*.py")
        (self.work / source.name).write_bytes(source.read_bytes())
        return self.work / source.name

    def job(self, name, recipe=None, **flags):
        job = Job(recipe or self.todays_recipe(name), *self.runs[name]["flags"].split(), cwd=self.work, **flags)
        job.folder = Path(flags.get("output_dir") or self.folder(name))
        return job

    def start(self, name, recipe=None, expect=0, **flags):
        """Runs the original command."""
        return self.job(name, recipe, **flags).wait(expect)

    def assert_ends_as_released(self, name, result):
        for found, expected in zip(result.metrics, self.runs[name]["metrics"], strict=True):
            compared = expected.keys() - NOT_RESULTS
            expected = {key: expected[key] for key in compared}
            assert {key: found[key] for key in compared} == pytest.approx(expected, rel=1e-4, abs=1e-6)
        results = load_file(STORED / self.release / f"{self.prefix}results.safetensors").items()
        weights = {key.partition("/")[2]: value for key, value in results if key.startswith(f"{name}/")}
        assert_same_weights(result, weights)


def runs_of(release, prefix=""):
    return json.loads((STORED / release / f"{prefix}runs.json").read_text())
