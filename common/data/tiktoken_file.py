"""Kimi's tokenizer, built from its files without running the code that comes with them."""

import ast
import base64
from pathlib import Path

from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from common.files import read_json

RESERVED_TOKENS = 256


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(path: str) -> dict[bytes, int]:
        lines = map(bytes.split, filter(None, Path(path).read_bytes().splitlines()))
        return {base64.b64decode(token): int(rank) for token, rank in lines}


def _split_pattern(folder: Path) -> str:
    """Reads `pat_str` from the tokenizer's source, since a tiktoken file does not say how text is split."""
    for path in folder.glob("tokenization_*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Assign([ast.Name("pat_str")], ast.Call(ast.Attribute(ast.Constant("|"), "join"), [parts])):
                    return "|".join(ast.literal_eval(parts))
    raise ValueError("no tokenization_*.py gives the pat_str of tiktoken.model; add that file, or a tokenizer.json")


def from_tiktoken(folder: Path) -> PreTrainedTokenizerFast:
    """Returns the tokenizer of a folder with tiktoken.model."""
    settings, path = read_json(folder / "tokenizer_config.json"), str(folder / "tiktoken.model")
    first = len(_Converter.load_tiktoken_bpe(path))
    named = {int(index): token["content"] for index, token in settings.get("added_tokens_decoder", {}).items()}
    added = [named.get(index, f"<|reserved_token_{index}|>") for index in range(first, first + RESERVED_TOKENS)]
    roles = {f"{role}_token": settings.get(f"{role}_token") for role in ("bos", "eos", "pad", "unk")}
    jinja = folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=_Converter(path, _split_pattern(folder), extra_special_tokens=added).converted(),
        chat_template=jinja.read_text(encoding="utf-8") if jinja.exists() else settings.get("chat_template"),
        **{role: token["content"] if isinstance(token, dict) else token for role, token in roles.items() if token},
    )
