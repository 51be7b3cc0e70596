"""A config's values and its command line, as they may be written down: without secrets."""

import re
import shlex
import sys
from typing import Any

from common.files import digest
from common.flags import Flags, RecipeFlags

HIDDEN = "***"
SERVICES = "access|anthropic|api|auth|aws|bearer|github|gitlab|hf|hub|openai|private|secret|slack|wandb"
CREDENTIAL = re.compile(rf"(^|_)(secret|password)$|(^|(^|_)({SERVICES})_)(token|key)$")
MAYBE_SECRET = re.compile(r"_(token|key)$")
SWITCH = re.compile(r"true|false|yes|no|[tfyn01]", re.IGNORECASE)  # as of --lora_key, which is no secret


def without_secrets(name: str, value: Any) -> Any:
    """Returns a flag's value as it may be written down. A credential is hidden. A value that may be one, as of
    --stop_token, leaves a digest, so that two of them still make two runs."""
    name = name.lstrip("-").replace("-", "_")
    if value and not SWITCH.fullmatch(str(value)):
        if CREDENTIAL.search(name):
            return HIDDEN
        if MAYBE_SECRET.search(name):
            return HIDDEN + digest(value)[:8]
    if isinstance(value, list):
        return [without_secrets(name, item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"\w+://\S+", value):
        return re.sub(r"(?<=://)[^/@]+@", f"{HIDDEN}@", value).split("?")[0]
    return value


def settings_of(config: Flags) -> dict[str, Any]:
    """Returns every flag's value, without secrets."""
    settings = config.values() | config.passed_on
    return {name: without_secrets(name, value) for name, value in settings.items()}


def command_line() -> str:
    """Returns the command that started this process, without secrets."""
    return as_command(["python", *(word for word in sys.argv if not word.startswith("--local_rank"))])


def as_command(words: list[str]) -> str:
    """Joins words for a shell, without secrets."""
    words = list(words)
    for index, word in enumerate(words):
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            words[index] = name + equals + without_secrets(name, value)
        elif index:
            words[index] = without_secrets(words[index - 1] if words[index - 1].startswith("--") else "", word)
    return shlex.join(words)


def training_settings(config: RecipeFlags) -> dict[str, Any]:
    """Returns the settings that can change the result."""
    free = {*config.names_with("free"), *config.free_on_resume}
    return {name: value for name, value in settings_of(config).items() if name not in free}
