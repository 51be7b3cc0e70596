"""A command line and an optional YAML file -> a recipe's `Config`."""

import argparse
import copy
import dataclasses
import difflib
import inspect
import itertools
import re
import sys
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import yaml
from transformers import HfArgumentParser

from common.console import say, warn
from common.defaults import changed_defaults, default_of, sample_settings
from common.errors import UserError
from common.flags import TRAITS, DataFlags, Flags, ModelFlags, RecipeFlags, RunFlags, ScheduleFlags, TuningFlags

ConfigT = TypeVar("ConfigT", bound=Flags)
SAMPLES = Path(__file__).parent / "data" / "samples"


class _Parser(HfArgumentParser):
    """Returns only what the user gave, so that a default can be told from a choice."""

    def __init__(self, config_type: type) -> None:
        super().__init__(config_type, allow_abbrev=False, add_help=False, conflict_handler="resolve")
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse's own takes -1e-3 for a flag
        for action in self._actions:
            action.default, action.required = argparse.SUPPRESS, False

    @staticmethod
    def _parse_dataclass_field(parser: argparse.ArgumentParser, field: Any) -> None:
        plain = copy.copy(field)  # transformers hands all metadata to argparse
        plain.metadata = {key: value for key, value in field.metadata.items() if key not in TRAITS}
        HfArgumentParser._parse_dataclass_field(parser, plain)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def parse(config_type: type[ConfigT], arguments: list[str], engine_flags: type | None = None) -> ConfigT:
    """Returns a checked config. Flags that `config_type` lacks go to the dataclass `engine_flags`, and end up in
    `config.passed_on`."""
    if {"-h", "--help"} & set(arguments):
        say(help_text(config_type))
        sys.exit(0)
    parsers = [_Parser(config_type), *([_Parser(engine_flags)] if engine_flags else [])]
    actions = parsers[-1]._option_string_actions
    actions |= {alias: actions[name] for alias, name in config_type.engine_aliases.items() if name in actions}
    _check_repeats(parsers, arguments, strict=issubclass(config_type, TuningFlags))
    from_file, arguments = _read_config_file(arguments, issubclass(config_type, TuningFlags))
    arguments = from_file + arguments
    parsed = []
    for parser in parsers:
        namespace, arguments = parser.parse_known_args(arguments)
        parsed.append(vars(namespace))
    if arguments:
        known = [option for parser in parsers for action in parser._actions for option in action.option_strings]
        unknown = arguments[0].split("=")[0]
        close = difflib.get_close_matches(unknown, known, n=1)
        raise UserError(f"Unknown flag {unknown}. " + (f"Did you mean {close[0]}? " if close else "") + "See --help.")

    config = make_config(config_type, parsed[0])
    config.passed_on = parsed[1] if engine_flags else {}
    config.found.from_file = from_file
    return config


def make_config(config_type: type[ConfigT], arguments: dict[str, Any]) -> ConfigT:
    """Returns the config of these arguments. If neither they nor its defaults name data, it has the bundled sample."""
    sources = {"data", "mix"} if issubclass(config_type, TuningFlags) else {"data"}
    changed = changed_defaults(config_type)
    implied: dict[str, Any] = {}
    if sources & arguments.keys():
        implied = dict.fromkeys(sources)  # either flag replaces a default of the other
    elif not sources & changed:
        implied = {"data": str(SAMPLES / config_type.sample)}
        if not {"plan_gpus", "gpu_memory_gb"} & {*arguments, *changed}:  # a plan is for a real run's settings
            settings = {name: value for name, value in sample_settings(config_type).items() if name not in arguments}
            listed = " ".join(f"--{name} {value}" for name, value in settings.items())
            say(f"No --data given: using the bundled, model-written sample {config_type.sample}. {listed}")
            implied |= settings
    config = config_type(**implied | arguments)
    config.given = arguments.keys() | (changed - implied.keys())
    config.found.arguments = arguments
    return config


def with_sample(config: ConfigT) -> ConfigT:
    """Returns a copy of a config that Python has made, with the bundled sample if it names no data."""
    if config.data or config.mix:
        return copy.deepcopy(config)
    arguments = config.found.arguments
    untouched = vars(type(config)(**arguments))
    set_since = {name: vars(config)[name] for name in config.__dataclass_fields__.keys() & untouched.keys()}
    set_since = {name: value for name, value in set_since.items() if value != untouched[name]}
    other = make_config(type(config), arguments | set_since)
    other.passed_on = dict(config.passed_on)
    return other


def _check_repeats(parsers: list[_Parser], arguments: list[str], strict: bool) -> None:
    """Says when a later flag drops an earlier value. Under two names that is a mistake, which `strict` refuses."""
    actions = {name: action for parser in reversed(parsers) for name, action in parser._option_string_actions.items()}
    seen: dict[str, tuple[str, object]] = {}
    starts = [place for place, word in enumerate(arguments) if word.partition("=")[0] in actions]
    for start, end in itertools.pairwise([*starts, len(arguments)]):
        words, name = arguments[start:end], arguments[start].partition("=")[0]
        parser = next(parser for parser in parsers if name in parser._option_string_actions)
        dest = actions[name].dest
        value = getattr(parser.parse_known_args(words)[0], dest)
        earlier_name, earlier = seen.get(dest, (name, value))
        if earlier != value and strict and earlier_name.replace("-", "_") != name.replace("-", "_"):
            raise UserError(f"{earlier_name} and {name} are the same setting, with different values. Keep one.")
        if earlier != value and dest in ("data", "eval_data", "mix"):
            fix = "To train on several data sets, give them after one --mix." if strict else "Give a folder or a glob."
            warn(f"{name} is given again, so {earlier} is not read. {fix}")
        seen[dest] = name, value


def _is_flat(value: object) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def _read_config_file(arguments: list[str], has_mix: bool) -> tuple[list[str], list[str]]:
    """Returns the settings of --config as flags, and the other arguments."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config")
    found, arguments = finder.parse_known_args(arguments)
    if found.config is None:
        return [], arguments
    try:
        # BaseLoader keeps every value as text, so the file is typed exactly as the command line is.
        settings = yaml.load(Path(found.config).read_bytes(), Loader=yaml.BaseLoader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read --config {found.config}: {error}") from None
    if not isinstance(settings, dict) or not all(map(_is_flat, settings.values())):
        raise UserError(f"--config {found.config} must hold lines such as `learning_rate: 1e-4`, without nesting.")
    mix = ["--mix", *settings.pop("mix")] if has_mix and isinstance(settings.get("mix"), list) else []
    settings = {name: ",".join(value) if isinstance(value, list) else value for name, value in settings.items()}
    defaults = [f"--{name}={value}" for name, value in settings.items() if value not in ("", "null", "~")]
    return defaults + mix, arguments


def help_text(config_type: type[Flags]) -> str:
    """Returns --help: the recipe's docstring, and its flags by group."""
    fields = {field.name: field for field in dataclasses.fields(config_type)}
    base = Flags.__dataclass_fields__
    shared = next(
        kind for kind in (TuningFlags, RecipeFlags, Flags) if issubclass(config_type, kind)
    ).__dataclass_fields__
    groups = {"this recipe": [name for name in fields if name not in shared]}
    for group in (ModelFlags, DataFlags, ScheduleFlags, RunFlags):
        groups[str(group.__doc__)] = [field.name for field in dataclasses.fields(group)]
    if issubclass(config_type, RecipeFlags):
        groups["schedule"] += [field.name for field in dataclasses.fields(RecipeFlags) if field.name not in base]
    if issubclass(config_type, TuningFlags):
        groups["tuning"] = [name for name in shared if name not in RecipeFlags.__dataclass_fields__]
    lines = [inspect.getdoc(sys.modules[config_type.__module__]) or ""]
    for title, names in groups.items():
        lines.append(f"\n{title}:")
        for name in names:
            field = fields[name]
            text = field.metadata.get("help") or shared.get(name, field).metadata.get("help", "")
            default = "" if default_of(field) is None else f" [{default_of(field)}]"
            aliases = "".join(f" (or {alias})" for alias in field.metadata.get("aliases", []))
            lines.append(f"  --{name:<27} {text}{default}{aliases}")
    lines.append(f"  --{'config':<27} YAML file of `flag: value` lines that sets defaults")
    return "\n".join(lines)
