"""A source -> its rows, through the token cache."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from common import ranks
from common.console import warn
from common.data.cache import cached_rows, damage_of
from common.data.encode import Encoder, TokenizeOptions
from common.data.file_formats import format_of
from common.data.rows import Row, Rows
from common.data.sources import Source
from common.data.stats import DataStats
from common.data.tokenizer import tokenizer_fingerprint
from common.data.workers import tokenise_on_all_cores
from common.errors import UserError
from common.files import digest
from common.flags import Flags

KEY_VERSION = 1  # a run's identity holds its cache's key, so this stays when the reading or the format changes
READER_VERSION = 4  # ends a cache's name; raise it when the same files and options give other rows


class TokenCaches:
    """Finds or builds the caches of one tokenizer and one encoding."""

    def __init__(self, flags: Flags, tokenizer: PreTrainedTokenizerFast, encoding: TokenizeOptions) -> None:
        self.flags, self.encoding, self.encoder = flags, encoding, Encoder(tokenizer, encoding)
        self.tokenizer_fingerprint = tokenizer_fingerprint(tokenizer)
        self.opened: dict[str, str] = {}  # each key -> the name of its cache

    def rows_of(self, source: Source, partition_tokens: int | None = None) -> tuple[Rows, DataStats, str]:
        """Returns a source's rows, what happened to them, and their key. Call it on every rank."""
        state = ranks.on_main(lambda: (source.times(), source.fingerprint()))
        key = digest([(KEY_VERSION, self.tokenizer_fingerprint, self.encoding.hashed(), partition_tokens), state[1]])
        folder = ranks.on_main(lambda: self._folder_of(source, key))
        self.opened[key] = folder.name
        chunks = folder.with_name(f".chunks-{folder.name}")
        identity: dict[str, object] = {
            "key": key,
            "tokenizer": self.tokenizer_fingerprint,
            "encoding": self.encoding.hashed(),
        }
        identity["reader"] = READER_VERSION
        identity["files"] = list(map(str, source.files)) or [source.name]
        read = self.read(source, state, chunks)
        rows, stats = cached_rows(folder, identity, read, self.encoder.stats, partition_tokens)
        if ranks.is_main():
            shutil.rmtree(chunks, ignore_errors=True)
        return rows, stats, key

    def read(self, source: Source, state: tuple[list[int], list[str]], chunks: Path | None) -> Iterator[Row]:
        """Yields the source's rows, and fills the encoder's stats."""
        stats = self.encoder.stats = DataStats()

        def rows() -> Iterator[Row]:
            records = source.records(self.encoding.layout, stats.warn)
            yield from self.encoder.rows_of(tokenise_on_all_cores(self.encoder, records, chunks))
            if (source.times(), source.fingerprint()) != state:
                raise UserError(f"{source.name} changed while it was read. Run the command again once it is complete.")

        return rows()

    def _folder_of(self, source: Source, key: str) -> Path:
        """Returns the folder of a source's cache. A stored run keeps its own, however the files would be read now."""
        root = self.flags.cache / "tokens"
        stored = self.flags.found.record.get("token_caches", {}).get(key)
        if stored and not damage_of(root / stored):
            return root / stored
        if stored:
            warn(f"this run's token cache of {source.name} is missing or damaged, so the files are read again.")
        name = re.sub(r"[^\w-]+", "_", Path(source.name).name)[:40]
        reader = digest([READER_VERSION, list(map(format_of, source.files))])[:6]
        return root / f"{name}-{key}-{reader}"
