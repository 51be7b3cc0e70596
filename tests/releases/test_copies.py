"""The flags of c57419f, and the copies that its `new` made."""

import dataclasses
import json
import runpy

import pytest

from tests.harness import ROOT
from tests.releases.stored_runs import RECIPES, STORED, StoredRuns, runs_of

# One run for each file: the five recipes, and each example edit.
NAMES = [name for name, run in runs_of("c57419f").items() if run["recipe"] == name]


@pytest.mark.parametrize("name", NAMES)
def test_a_copy_resumes_its_run_and_starts_a_new_one(name, tmp_path):
    stored = StoredRuns("c57419f", tmp_path)
    copy = stored.users_copy(name)
    stored.assert_ends_as_released(name, stored.start(name, copy))
    # One chat is longer than the tiny model's context, and a new run no longer cuts it.
    assert "Done: 4 steps" in stored.start(name, copy, output_dir=tmp_path / "new", accept="long_rows").output


def test_an_assignment_to_found_fails_at_once_and_the_changelog_mends_it(tmp_path):
    line = "config.found.may_use_fp16 = False"
    stored = StoredRuns("c57419f", tmp_path)
    copy = stored.users_copy("lit_lora_pretrain")
    output = stored.start("lit_lora_pretrain", copy, ranks=2, expect=1).output
    assert "cannot assign to field 'may_use_fp16'" in output
    assert "rows to train on" not in output
    assert line in (ROOT / "CHANGELOG.md").read_text()
    copy.write_text(copy.read_text().replace(line, ""))
    assert "Done: 4 steps" in stored.start("lit_lora_pretrain", copy, ranks=2).output


@pytest.mark.quick
@pytest.mark.parametrize("name", RECIPES)
def test_every_flag_and_alias_is_still_there(name):
    fields = dataclasses.fields(runpy.run_path(str(ROOT / "recipes" / f"{name}.py"))["Config"])
    today = {word for field in fields for word in (f"--{field.name}", *field.metadata["aliases"])}
    assert set(json.loads((STORED / "c57419f" / "flags.json").read_text())[name].split()) <= today
