"""A flag has one effect, whether it is typed, in YAML, an edited default, or set from Python."""

import dataclasses
import json
import re
import runpy
import sys
import types
import typing
from pathlib import Path

import pytest

from common import UserError, flag
from common.declare import declared
from common.parser import parse
from common.run.identity import request_of
from common.run.resolve import resolve
from tests.harness import ROOT, as_arguments
from tests.resumable import RECIPES

CONFIGS = {name: runpy.run_path(str(ROOT / "recipes" / f"{name}.py"))["Config"] for name in RECIPES}
# A value for each flag whose type does not suggest one, and the flags that it needs beside it.
VALUES = {
    "accept": ("diverged", {}),
    "chat_template_kwargs": ('{"enable_thinking": false}', {}),
    "draft_norms": ("fc_norm", {}),
    "eval_fraction": (0.25, {}),
    "eval_strategy": ("no", {}),
    "gpu": ("T4", {"dry_run": True}),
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
    automatic = declared(CONFIGS[recipe], field.name, "auto")
    kind = next(iter(set(typing.get_args(field.type)) - {type(None)}), field.type)
    literal = next((x for x in (field.type, kind) if typing.get_origin(x) is typing.Literal), None)
    if literal:
        value = next(value for value in typing.get_args(literal) if value not in (field.default, automatic))
        return value, {"use_lora": True} if (recipe, field.name) == ("coder_sft", "bits") else {}
    return {bool: not (field.default or automatic), int: 7777, float: 0.75, str: "other"}[kind], {}


def copy_with(recipe, name, value):
    kind = CONFIGS[recipe].__dataclass_fields__[name].type
    return dataclasses.make_dataclass("Config", [(name, kind, flag(value))], bases=(CONFIGS[recipe],), kw_only=True)


def edited(recipe, name, value, module_name, path):
    """The config of the recipe's source with this default, run as the module `module_name` at `path`."""
    source = (ROOT / "recipes" / f"{recipe}.py").read_text()
    default = rf"(?m)^(    {name}: .*? = flag\(\s*)(\"[^\"]*\"|[^,)]+)"
    source, count = re.subn(default, lambda old: f"{old[1]}{value!r}", source)
    if not count:  # the recipe inherits this flag
        source, count = re.subn(r"(?m)^(?=    sample_settings: )", f"    {name}: TYPE = flag({value!r})\n", source)
    assert count == 1
    module = types.ModuleType(module_name)
    vars(module).update(__file__=str(path), TYPE=CONFIGS[recipe].__dataclass_fields__[name].type)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module_name, module)
        exec(compile(source, str(path), "exec"), vars(module))
    return module.Config


def every_way(recipe, name, value, beside, folder):
    """The table: each way to give one flag."""
    config_type, others = CONFIGS[recipe], as_arguments(beside)
    (folder / "flags.yaml").write_text(f"{name}: {json.dumps(value)}")

    def assigned():
        config = config_type(**beside)
        setattr(config, name, value)
        return config

    words = [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return {
        "typed": lambda: parse(config_type, [*words, *others]),
        "in YAML": lambda: parse(config_type, ["--config", str(folder / "flags.yaml"), *others]),
        "default in a copy": lambda: parse(edited(recipe, name, value, "mine", folder / "mine.py"), others),
        "default in place": lambda: parse(
            edited(recipe, name, value, f"recipes.{recipe}", ROOT / "recipes" / f"{recipe}.py"), others
        ),
        "argument": lambda: config_type(**beside, **{name: value}),
        "assigned": assigned,
    }


def effect_of(make_config):
    """All that a run takes from its config: its values, its folder, and what is left for it to choose."""
    try:
        config = make_config().rebuilt()  # as `main` does
    except UserError as error:
        return str(error)
    request, left_open = request_of(config, None), config.open_flags()
    config.choose(**config.sample_settings)
    return config.choose_automatic_values().values(), config.passed_on, request, left_open


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_flag_has_one_effect_however_it_is_given(recipe, subtests, tmp_path):
    for field in dataclasses.fields(CONFIGS[recipe]):
        with subtests.test(field.name):
            value, beside = other_value(recipe, field)
            ways = every_way(recipe, field.name, value, beside, tmp_path)
            typed = effect_of(ways.pop("typed"))
            assert typed[0][field.name] == value
            for way, make_config in ways.items():
                assert effect_of(make_config) == typed, way


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("bits", 3, "--bits is 3. Choose from: 4, 8, 16"),
        ("bits", 4, "Add --use_lora"),
        ("learning_rate", -1.0, "not negative"),
        ("eval_fraction", 1.5, "is a fraction"),
    ],
)
def test_a_bad_value_gets_one_error_however_it_is_given(name, value, message, tmp_path):
    errors = {effect_of(make_config) for make_config in every_way("coder_sft", name, value, {}, tmp_path).values()}
    assert len(errors) == 1
    assert message in errors.pop()


def test_python_may_give_a_path_and_may_not_misspell_a_flag():
    config = CONFIGS["qlora_moe"](data=Path("a") / "b.jsonl")
    assert config.data == "a/b.jsonl"
    config.learning_rat = 0.1
    with pytest.raises(UserError, match="Did you mean learning_rate"):
        config.rebuilt()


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


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_sample_and_its_settings_fill_only_what_is_open(recipe, model_of):
    name, value = next(iter(CONFIGS[recipe].sample_settings.items()))
    left, given = (CONFIGS[recipe](model=str(model_of()), **flags) for flags in ({}, {name: 3 * value}))
    resolve(left)
    resolve(given)
    assert Path(left.data).exists()
    assert (getattr(left, name), getattr(given, name)) == (value, 3 * value)
