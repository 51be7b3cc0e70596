"""From the data flags to rows to train on and rows to hold out. Every recipe gets its data here."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from common import ranks
from common.console import say
from common.data.cache import cached_rows, open_cache
from common.data.columns import Layout
from common.data.encode import Encoder, Encoding, Tally
from common.data.jllm import is_jllm_cache, open_jllm_cache
from common.data.rows import Row, Rows, Sizes
from common.data.sources import Source, find_source
from common.data.tokenizer import tokenizer_fingerprint
from common.errors import UserError
from common.files import digest, read_json
from common.flags import Flags
from common.weights.hub import load_config

KEY_VERSION = 1  # a run's identity holds its cache's key, so this stays when the cache's format changes


@dataclass
class Data:
    """A run's rows to train on and to hold out, with what is known about them."""

    train: Any  # Rows, or a Mixture of them
    held_out: Rows | list[Row]
    tally: Tally
    fingerprint: str
    sizes: Sizes

    def max_tokens(self, rows: int, max_length: int) -> int:
        """The most tokens that a micro-batch of this many rows can hold."""
        longest = sorted(self.sizes.lengths.items(), reverse=True)[:rows] or [(max_length, rows)]
        return sum([length for length, count in longest for _ in range(min(count, rows))][:rows])


def encoding_of(flags: Flags, drop_long: bool = False, prompts_suffice: bool = False) -> Encoding:
    """Collects the flags that shape rows."""
    layout = Layout(flags.prompt_field, flags.response_field, flags.text_field, flags.split_text, prompts_suffice)
    vocab_size = load_config(flags).get_text_config().vocab_size
    return Encoding(layout, flags.max_length, vocab_size, flags.system_prompt, flags.skip_bad_rows, drop_long)


def tokenise(
    source: Source,
    flags: Flags,
    tokenizer: PreTrainedTokenizerFast,
    encoding: Encoding,
    partition_tokens: int | None = None,
) -> tuple[Rows, Tally, str]:
    """Returns a source's rows, what happened to them, and their cache's key. Builds the cache if there is none."""
    shape = KEY_VERSION, tokenizer_fingerprint(tokenizer), encoding.hashed(), partition_tokens
    key = ranks.on_main(lambda: digest([shape, source.fingerprint()]))
    name = re.sub(r"[^\w-]+", "_", Path(source.name).name)[:40]
    folder = flags.cache / "tokens" / f"{name}-{key}"
    encoder = Encoder(tokenizer, encoding)
    rows = encoder.rows(source.records(encoding.layout))
    return *cached_rows(folder, {"key": key, "tokenizer": shape[1]}, rows, encoder.tally, partition_tokens), key


def _open(
    name: str,
    flags: Flags,
    tokenizer: PreTrainedTokenizerFast,
    encoding: Encoding,
    partition_tokens: int | None,
    held_out: bool,
) -> tuple[Rows, Tally, str]:
    path = Path(name).expanduser()
    if (path / "cache.json").is_file():
        if read_json(path / "cache.json").get("tokenizer") != tokenizer_fingerprint(tokenizer):
            raise UserError(f"{path} was made with another tokenizer or template. Give the raw data instead.")
        rows, tally = open_cache(path)
        fingerprint = read_json(path / "cache.json")["key"]
    elif is_jllm_cache(path):
        rows, tally, fingerprint = open_jllm_cache(path, tokenizer, encoding.vocab_size)
    else:
        if not path.exists():
            ranks.on_main(lambda: bool(find_source(name, held_out)))  # one rank downloads; the others wait
        rows, tally, fingerprint = tokenise(find_source(name, held_out), flags, tokenizer, encoding, partition_tokens)
    report(name, rows, tally)
    return rows, tally, fingerprint


def report(name: str, rows: Rows, tally: Tally) -> None:
    """Prints how many rows a source gave, and what was dropped or changed. No rows at all is an error."""

    def lines(counts: Counter[str], verb: str) -> list[str]:
        first = {what: f" (first: {origin})" for what, origin in tally.examples.items()}
        return [f"  {verb}{count:,} x {what}{first.get(what, '')}" for what, count in counts.most_common()]

    dropped = lines(tally.dropped, "dropped ")
    if not len(rows):
        fix = "Raise --max_length." if any("--max_length" in reason for reason in tally.dropped) else "Check the file."
        raise UserError("\n".join([f"{name} has no rows to train on. {fix}", *dropped]))
    say("\n".join([f"{name}: {len(rows):,} rows", *dropped, *lines(tally.notes, "")]))


def prepare_data(
    flags: Flags, tokenizer: PreTrainedTokenizerFast, drop_long: bool = False, partition_tokens: int | None = None
) -> Data:
    """Reads --data and --eval_data through the token cache. Call it on every rank. With `partition_tokens` the cache is
    partitioned parquet, and only one partition is in memory at a time."""
    if tokenizer is None:  # a plan from config.json alone
        return Data(Rows([]), [], Tally(), "", Sizes())
    ranks.require_shared(flags.cache, "--cache_dir")
    encoding = encoding_of(flags, drop_long)
    train, tally, fingerprint = _open(str(flags.data), flags, tokenizer, encoding, partition_tokens, held_out=False)
    train = train.sample(flags.max_samples, flags.seed)
    held_out: Rows | list[Row]
    if flags.eval_data:
        rows, _, eval_fingerprint = _open(flags.eval_data, flags, tokenizer, encoding, None, held_out=True)
        held_out, fingerprint = rows, fingerprint + eval_fingerprint
    else:
        train, held_out = train.hold_out(flags.eval_fraction, flags.seed)
    return Data(train, held_out, tally, fingerprint, ranks.on_main(train.sizes))
