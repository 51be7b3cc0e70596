"""A new default in a copy of a recipe does what that flag does on the command line."""

import dataclasses
import runpy
import typing
from pathlib import Path

import pytest

from common import Flags, RecipeFlags, TuningFlags, UserError, flag
from common.defaults import changed_defaults
from common.parser import parse
from common.run.identity import settings_of, training_settings
from tests.harness import ROOT, as_arguments
from tests.resumable import RECIPES

CONFIGS = {name: runpy.run_path(str(ROOT / "recipes" / f"{name}.py"))["Config"] for name in RECIPES}
# A value for each flag whose type does not suggest one, and the flags that it needs beside it.
VALUES = {
    "chat_template_kwargs": ('{"enable_thinking": false}', {}),
    "draft_norms": ("fc_norm", {}),
    "eval_fraction": (0.25, {}),
    "eval_strategy": ("no", {}),
    "gpu_memory_gb": (24.0, {"dry_run": True}),
    "lora_dropout": (0.25, {}),
    "mix": (["a.jsonl", "b.jsonl"], {}),
    "mix_weights": ("1", {"mix": "a.jsonl"}),
    "only_optimize_lora": (True, {"lora_dim": 2}),
    "plan_gpus": (2, {"dry_run": True}),
    "host_memory_gb": (64.0, {"dry_run": True}),
    "precision": ("bf16-true", {}),
    "report_to": ("wandb", {}),
    "zero_stage": (2, {}),
}


def other_value(recipe, field):
    if field.name in VALUES:
        return VALUES[field.name]
    kind = next(iter(set(typing.get_args(field.type)) - {type(None)}), field.type)
    literal = next((x for x in (field.type, kind) if typing.get_origin(x) is typing.Literal), None)
    if literal:
        value = next(value for value in typing.get_args(literal) if value != field.default)
        return value, {"use_lora": True} if (recipe, field.name) == ("coder_sft", "bits") else {}
    return {bool: not field.default, int: 7777, float: 0.75, str: "other"}[kind], {}


def copy_with(recipe, name, value):
    kind = CONFIGS[recipe].__dataclass_fields__[name].type
    return dataclasses.make_dataclass("Config", [(name, kind, flag(value))], bases=(CONFIGS[recipe],), kw_only=True)


def seen_by_helpers(config):
    """Read as from inside common/, where a copy's own flag of a common name is hidden."""
    names = [field.name for field in dataclasses.fields(config)]
    return eval("{name: getattr(config, name) for name in names}", {"__name__": "common.x", **locals()})


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_new_default_equals_its_flag(recipe, subtests):
    assert not changed_defaults(CONFIGS[recipe])
    for field in dataclasses.fields(CONFIGS[recipe]):
        with subtests.test(field.name):
            value, beside = other_value(recipe, field)
            words = [f"--{field.name}", *map(str, value if isinstance(value, list) else [value])]
            by_flag = parse(CONFIGS[recipe], [*words, *as_arguments(beside)])
            by_default = parse(copy_with(recipe, field.name, value), as_arguments(beside))
            assert seen_by_helpers(by_default)[field.name] == value
            assert seen_by_helpers(by_default) == seen_by_helpers(by_flag) and by_default.given == by_flag.given
            assert training_settings(by_default) == training_settings(by_flag)


def test_the_command_line_wins_over_a_new_default():
    assert parse(copy_with("qlora_moe", "train_on", "last"), ["--train_on", "each"]).train_on == "each"
    config = parse(copy_with("qlora_moe", "data", "mine.jsonl"), ["--mix", "a", "b"])
    assert (config.data, config.mix) == (None, ["a", "b"])


def test_a_default_that_python_would_ignore_is_refused():
    @dataclasses.dataclass
    class Untyped(CONFIGS["qlora_moe"]):
        learning_rate = 0.5

    class Undecorated(CONFIGS["qlora_moe"]):
        learning_rate: float = 0.5

    for kind in (Untyped, Undecorated):
        with pytest.raises(UserError, match="default of learning_rate .* would be ignored"):
            parse(kind, [])


@pytest.mark.parametrize(
    ("base", "name"), [(Flags, "encoding"), (TuningFlags, "data_split"), (RecipeFlags, "eval_split")]
)
def test_a_released_copy_keeps_its_own_flag_of_a_later_name(base, name, capsys):
    own = dataclasses.make_dataclass("Config", [("beta", float, flag(0.1)), (name, str, flag("a"))], bases=(base,))
    config = parse(own, ["--data", "a", f"--{name}", "2,4,4"])
    assert getattr(config, name) == settings_of(config)[name] == "2,4,4" and config.eval_data is None
    assert seen_by_helpers(config)[name] is None and f"its own --{name}" in capsys.readouterr().out


def test_the_sample_is_a_file():
    for config_type in CONFIGS.values():
        assert Path(parse(config_type, []).data).exists()
