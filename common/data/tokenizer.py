"""The model's tokenizer, with the chat template that the run trains in."""

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerFast

from common.checks import Finding
from common.console import say, warn
from common.data.tiktoken_file import from_tiktoken
from common.errors import UserError
from common.files import digest, read_json, write_json
from common.flags import Flags
from common.hub import is_litgpt, litgpt_settings, model_folder, transformers_config
from common.masking.defaults import with_defaults, without_defaults
from common.masking.template import Template
from common.origin import ModelSource

EXPORT_RECORD = "llm_recipes.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "tiktoken.model")
TOKENIZER_PATTERNS = """tokenizer.json tokenizer_config.json tokenization_*.py special_tokens_map.json added_tokens.json
    vocab.* merges.txt *.model *.tiktoken tekken.json chat_template.* additional_chat_templates
    *processor_config.json""".split()
# Servers parse these out of an answer's text, from which they have removed all control tokens.
TAGS_IN_TEXT = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>".split()


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER_FILES)


def _named(template: str | dict[str, str]) -> dict[str, str]:
    return template if isinstance(template, dict) else {"default": template}


def open_tokenizer(folder: Path, trust_remote_code: bool = False, config: Any = None) -> PreTrainedTokenizerFast:
    """Loads the tokenizer in a folder, and checks that training can use it. The model's `config` chooses its class
    in a folder that has none, as an adapter's."""
    if not has_tokenizer(folder):
        raise UserError(f"{folder} has no tokenizer. Copy the model's tokenizer.json and tokenizer_config.json there.")
    try:
        if (folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists():
            tokenizer = from_tiktoken(folder)
        else:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, config=config)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token is None:
        raise UserError(f"The tokenizer in {folder} needs a tokenizer.json, and an eos_token in tokenizer_config.json.")
    if tokenizer.chat_template and (folder / EXPORT_RECORD).exists():  # here that file's flags are the defaults
        templates = {name: without_defaults(source) for name, source in _named(tokenizer.chat_template).items()}
        tokenizer.chat_template = templates if isinstance(tokenizer.chat_template, dict) else templates["default"]
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def vocab_size(flags: Flags) -> int:
    """Returns the rows of a model's embedding. It refuses a folder that is no model."""
    folder = model_folder(flags.base)
    if flags.base.only_tokenizer:
        return len(open_tokenizer(folder, flags.trust_remote_code))
    if is_litgpt(folder):
        return litgpt_settings(folder)[1]["padded_vocab_size"]
    return transformers_config(flags).get_text_config().vocab_size


def tokenizer_findings(tokenizer: PreTrainedTokenizerFast | None, flags: Flags) -> list[Finding]:
    """Returns the check that fails if the tokenizer garbles plain words."""
    sample = "one two three"
    returned = tokenizer.decode(tokenizer.encode(sample, add_special_tokens=False)).strip() if tokenizer else sample
    if returned == sample:
        return []
    message = f"The tokenizer of {flags.model} turns {sample!r} into {returned!r}. Check its tokenizer_class."
    return [Finding("tokenizer", message)]


def load_tokenizer(flags: Flags, prompt_format: str | None = None, fallback: str = "plain") -> PreTrainedTokenizerFast:
    """Loads the model's tokenizer with the template to train in. `prompt_format` is "chat", a built-in format, or None
    for the model's template and else `fallback`. A dry run on a folder without a tokenizer gets None."""
    vocab_size(flags)  # a folder that is no model should say so first
    if flags.dry_run and not has_tokenizer(model_folder(flags.base)):
        say(f"{flags.model} has no tokenizer, so the data is not checked and the plan assumes rows of --max_length.")
        return None
    tokenizer = open_tokenizer(model_folder(flags.base), flags.trust_remote_code)
    adapter = flags.found.initial_adapter
    if flags.chat_template:
        if prompt_format not in (None, "chat"):
            raise UserError(f"--chat_template and --prompt_format {prompt_format} both set the format. Remove one.")
        path = Path(flags.chat_template)
        if flags.chat_template == "chatml_tools" and not path.exists():
            path = Path(__file__).with_name("chatml_tools.jinja")
        try:
            tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot read --chat_template: {error}. Give the path of a Jinja file in UTF-8.") from None
    elif prompt_format not in (None, "chat"):
        tokenizer.chat_template = built_in_template(str(prompt_format), tokenizer)
    elif not prompt_format and adapter and adapter.chat_template:
        tokenizer.chat_template = adapter.chat_template
    elif not tokenizer.chat_template:
        if prompt_format == "chat":
            raise UserError(f"{flags.model} has no chat template. Give --chat_template, or --prompt_format {fallback}.")
        say(f"{flags.model} has no chat template; any chats are written in the '{fallback}' format.")
        tokenizer.chat_template = built_in_template(fallback, tokenizer)
    if adapter and adapter.chat_template not in (None, tokenizer.chat_template):
        warn("--init_adapter was trained in another chat template. Remove --prompt_format or --chat_template.")
    earlier = adapter.tokens if adapter else []
    asked = asked_tokens(flags)
    if known := [word for word in asked if word not in earlier and word in tokenizer.get_vocab()]:
        raise UserError(f"--add_tokens: {known[0]!r} is a token of {flags.model} already. Remove it from the list.")
    add_tokens(tokenizer, [*earlier, *asked], flags.found.record.get("control_tokens"))
    for word in asked:
        if (decoded := tokenizer.decode([tokenizer.convert_tokens_to_ids(word)])) != word:
            problem = f"--add_tokens: this tokenizer would decode {word!r} as {decoded!r}."
            if not flags.found.record:
                raise UserError(f"{problem} Spell it in ASCII.")
            warn(problem)
    return tokenizer


def asked_tokens(flags: Flags) -> list[str]:
    """Returns the tokens of --add_tokens."""
    return [word.strip() for word in (flags.add_tokens or "").split(",") if word.strip()]


def add_tokens(
    tokenizer: PreTrainedTokenizerFast, tokens: list[str], control: list[str] | None = None
) -> dict[int, list[int]]:
    """Adds tokens, and returns each new id with the ids that used to spell it. Unless `control` lists the control
    tokens, they are those that the template writes. Any text may spell the others."""
    if not tokens:
        return {}
    pieces = {token: tokenizer.encode(token, add_special_tokens=False) for token in tokens}
    if control is None and tokenizer.chat_template:
        with contextlib.suppress(UserError):  # a run on plain text needs no working template
            control = [token for token in filter(Template(tokenizer).writes, pieces) if token not in TAGS_IN_TEXT]
    new = [token for token in pieces if token not in tokenizer.get_vocab()]  # a stop token may only need training
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=token in (control or ())) for token in new])
    return {tokenizer.convert_tokens_to_ids(token): ids for token, ids in pieces.items()}


def adds_bos(tokenizer: PreTrainedTokenizerFast) -> bool:
    """Whether the tokenizer begins a text with BOS."""
    return bool(tokenizer.encode("a")[:1] == [tokenizer.bos_token_id])


def built_in_template(name: str, tokenizer: PreTrainedTokenizerFast) -> str:
    """Returns a built-in format as a chat template, so that one masking path serves all and `final/` carries it."""
    bos = "{{ bos_token }}" if adds_bos(tokenizer) or (name == "plain" and tokenizer.bos_token) else ""
    if name == "chatml":
        turn = r"'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'"
        return _template(bos, dict.fromkeys(("system", "user", "assistant", "tool"), turn), r"<|im_start|>assistant\n")
    if name == "plain":
        turns = {
            "system": r"m.content + '\n'",
            "user": r"'User: ' + m.content + '\n'",
            "tool": r"'Tool: ' + m.content + '\n'",
            "assistant": "'Assistant: ' + m.content + eos_token",
        }
        return _template(bos, turns, "Assistant:")
    end = "'<|EOT|>'" if len(tokenizer.encode("<|EOT|>", add_special_tokens=False)) == 1 else "eos_token"
    turns = {
        "system": r"m.content + '\n'",
        "user": r"'### Instruction:\n' + m.content.strip() + '\n'",
        "assistant": r"'### Response:\n' + m.content + '\n' + " + end + r" + ('' if loop.last else '\n')",
    }
    return _template(bos, turns, r"### Response:\n")


def _template(start: str, turns: dict[str, str], prompt: str) -> str:
    cases = "".join(f"{{% if m.role == '{role}' %}}{{{{ {text} }}}}{{% endif %}}" for role, text in turns.items())
    ending = f"{{% if add_generation_prompt %}}{{{{ '{prompt}' }}}}{{% endif %}}"
    return f"{start}{{% for m in messages %}}{cases}{{% endfor %}}{ending}"


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerFast) -> str:
    """Returns a digest of the tokenizer's rules, special tokens and template."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    return digest([rules, tokenizer.special_tokens_map, tokenizer.chat_template])


def stop_tokens(model: ModelSource, tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """Returns the tokens that end generation: the tokenizer's EOS, the generation config's, and the template's."""
    path = model_folder(model) / "generation_config.json"
    stated = read_json(path).get("eos_token_id") if path.exists() else None
    stops = [tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
    with contextlib.suppress(UserError):  # a run on plain text needs no working template
        stops += tokenizer.convert_tokens_to_ids(Template(tokenizer).turn_stops)
    return [token for token in dict.fromkeys(stops) if token is not None]


def served_templates(tokenizer: PreTrainedTokenizerFast, flags: Flags) -> dict[str, str]:
    """Returns the tokenizer's templates by name, with the run's system prompt and template arguments as defaults."""
    templates = _named(tokenizer.chat_template) if tokenizer.chat_template else {}
    options = json.loads(flags.chat_template_kwargs or "{}")
    if options.get("chat_template") in templates:
        templates = {"default": templates[options["chat_template"]]}
    system: Any = flags.system_prompt
    if templates and system and Template(tokenizer, options).wants_parts:
        system = [{"type": "text", "text": system}]
    return {name: with_defaults(source, system, options) for name, source in templates.items()}


def _write_templates(folder: Path, templates: dict[str, str]) -> None:
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    for name, source in templates.items():
        path = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(source, encoding="utf-8")
    listed = [{"name": name, "template": source} for name, source in templates.items()]
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        if path.exists() and "chat_template" in (settings := read_json(path)):
            write_json(path, settings | {"chat_template": listed if len(listed) > 1 else listed[0]["template"]})


def save_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerFast, flags: Flags) -> None:
    """Copies the base's tokenizer and processor files, and changes only what the run did: the template with its
    defaults, and the tokens at which generation stops."""
    source = model_folder(flags.base)
    for path in (path for pattern in TOKENIZER_PATTERNS for path in source.glob(pattern)):
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)
    base = open_tokenizer(source, flags.trust_remote_code)
    base_template, base.chat_template = base.chat_template, tokenizer.chat_template
    if tokenizer_fingerprint(base) != tokenizer_fingerprint(tokenizer):  # by new tokens, or by an edit
        tokenizer.save_pretrained(folder)
    templates = served_templates(tokenizer, flags)
    if templates and (templates != _named(base_template) or (source / EXPORT_RECORD).exists()):
        _write_templates(folder, templates)

    generation = read_json(path) if (path := source / "generation_config.json").exists() else {}
    stops, stated = stop_tokens(flags.base, tokenizer), generation.get("eos_token_id")
    if set(stops) != set(stated if isinstance(stated, list) else [stated]):
        generation["eos_token_id"] = stops
    write_json(folder / "generation_config.json", generation)
