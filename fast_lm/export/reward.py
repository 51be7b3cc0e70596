"""Has transformers read a reward model at the token that was trained. It reads the last one that is not padding."""

from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from common.files import read_json, write_json
from common.masking.chat import Message
from common.masking.template import ANSWERED, ASKED, Template


def last_token(tokenizer: PreTrainedTokenizerFast) -> int:
    """Returns the token that ends a chat."""
    text = Template(tokenizer).try_render([Message("user", ASKED), Message("assistant", ANSWERED)])
    return tokenizer.encode(text, add_special_tokens=False)[-1]


def pads_with_last_token(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerFast) -> bool:
    return getattr(config.get_text_config(), "pad_token_id", None) == last_token(tokenizer)


def choose_other_padding(folder: Path, tokenizer: PreTrainedTokenizerFast) -> None:
    """Gives the config and the tokenizer in a folder one padding token, with which no chat ends."""
    last = last_token(tokenizer)
    control = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
    padding = next((token for token in [tokenizer.pad_token_id, *control] if token not in (None, last)), None)
    text = None if padding is None else tokenizer.convert_ids_to_tokens(padding)
    for path in [*folder.glob("tokenizer_config.json"), *folder.glob("special_tokens_map.json")]:
        write_json(path, read_json(path) | {"pad_token": text})
    for path in folder.glob("config.json"):
        config = read_json(path)
        for part in filter(None, (config, config.get("text_config"))):
            part["pad_token_id"] = padding
        write_json(path, config)
