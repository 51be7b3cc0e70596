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
from common.declare import declared, default_of
from common.errors import UserError
from common.flags import DataFlags, LongRowFlags, ModelFlags, RecipeFlags, RunFlags, ScheduleFlags, TuningFlags

ConfigT = TypeVar("ConfigT", bound=RecipeFlags)
ARGPARSE_KEYS = ("aliases", "choices", "nargs")
GROUPS = (ModelFlags, DataFlags, ScheduleFlags, RunFlags, TuningFlags, LongRowFlags)


class _Parser(HfArgumentParser):
    """Returns only what the user gave, so that the config applies its own defaults."""

    def __init__(self, config_type: type) -> None:
        super().__init__(config_type, allow_abbrev=False, add_help=False, conflict_handler="resolve")
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse's own takes -1e-3 for a flag
        for action in self._actions:
            action.default = argparse.SUPPRESS
            action.required = False
            if issubclass(config_type, RecipeFlags):  # it checks its values itself, as it does from Python
                action.choices = None

    @staticmethod
    def _parse_dataclass_field(parser: argparse.ArgumentParser, field: Any) -> None:
        plain = copy.copy(field)  # transformers hands all metadata to argparse
        plain.metadata = {key: value for key, value in field.metadata.items() if key in ARGPARSE_KEYS}
        if field.type == bool | None and "nargs" not in plain.metadata:
            plain.default = True  # so that it gets its --no_NAME too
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
    _check_repeats(parsers, arguments)
    from_file, arguments = _read_config_file(arguments)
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

    config = config_type(**parsed[0])
    if engine_flags:
        config.passed_on |= parsed[1]
    config.config_file = from_file
    return config


def _check_repeats(parsers: list[_Parser], arguments: list[str]) -> None:
    """Refuses two names of one setting with different values, and says when a repeated flag drops data."""
    actions = {name: action for parser in reversed(parsers) for name, action in parser._option_string_actions.items()}
    seen: dict[str, tuple[str, object]] = {}
    starts = [place for place, word in enumerate(arguments) if word.partition("=")[0] in actions]
    for start, end in itertools.pairwise([*starts, len(arguments)]):
        words, name = arguments[start:end], arguments[start].partition("=")[0]
        parser = next(parser for parser in parsers if name in parser._option_string_actions)
        dest = actions[name].dest
        value = getattr(parser.parse_known_args(words)[0], dest)
        earlier_name, earlier = seen.get(dest, (name, value))
        if earlier != value and earlier_name.replace("-", "_") != name.replace("-", "_"):
            raise UserError(f"{earlier_name} and {name} are the same setting, with different values. Keep one.")
        if earlier != value and dest in ("data", "eval_data", "mix"):
            warn(f"{name} is given again, so {earlier} is not read. For several, give a folder, a glob or one --mix.")
        seen[dest] = name, value


def _is_flat(value: object) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def _read_config_file(arguments: list[str]) -> tuple[list[str], list[str]]:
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
    mix = ["--mix", *settings.pop("mix")] if isinstance(settings.get("mix"), list) else []
    settings = {name: ",".join(value) if isinstance(value, list) else value for name, value in settings.items()}
    defaults = [f"--{name}={value}" for name, value in settings.items() if value not in ("", "null", "~")]
    return defaults + mix, arguments


def help_text(config_type: type[RecipeFlags]) -> str:
    """Returns --help: the recipe's docstring, and its flags by group."""
    fields = {field.name: field for field in dataclasses.fields(config_type)}
    groups = {str(kind.__doc__): list(kind.__dataclass_fields__) for kind in GROUPS if issubclass(config_type, kind)}
    common = {name for names in groups.values() for name in names}
    lines = [inspect.getdoc(sys.modules[config_type.__module__]) or ""]
    for title, names in {"this recipe": [name for name in fields if name not in common], **groups}.items():
        lines.append(f"\n{title}:")
        for name in names:
            line = f"  --{name:<27} {declared(config_type, name, 'help') or ''}"
            default = default_of(fields[name])
            if default is None:
                default = declared(config_type, name, "auto")
            if default is not None:
                line += f" [{default}]"
            lines.append(line + "".join(f" (or {alias})" for alias in fields[name].metadata.get("aliases", [])))
    lines.append(f"  --{'config':<27} YAML file of `flag: value` lines, which the command line overrides")
    return "\n".join(lines)
