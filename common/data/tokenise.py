"""A source -> its rows, through the token cache."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from common import ranks, released
from common.console import say, warn
from common.data.cache import cached_rows, damage_of, open_whole_cache
from common.data.encode import Encoder, Encoding
from common.data.file_formats import format_of
from common.data.rows import Row, Rows
from common.data.sources import Source
from common.data.tally import Tally
from common.data.tokenizer import tokenizer_fingerprint
from common.data.workers import tokenise_on_all_cores
from common.errors import UserError
from common.files import digest
from common.flags import READING, Flags

KEY_VERSION = 1  # a run's identity holds its cache's key, so this stays when the reading or the format changes


def reading_mark(source: Source, reading: int) -> str:
    """Returns the end of a cache's name, which says how the files were read."""
    return digest([reading, list(map(format_of, source.files))])[:6]


class TokenCaches:
    """Finds or builds the caches of one tokenizer and one encoding."""

    def __init__(self, flags: Flags, tokenizer: PreTrainedTokenizerFast, encoding: Encoding) -> None:
        self.flags, self.encoding, self.encoder = flags, encoding, Encoder(tokenizer, encoding)
        self.tokenizer_fingerprint = tokenizer_fingerprint(tokenizer)

    def rows_of(self, source: Source, partition_tokens: int | None = None) -> tuple[Rows, Tally, str]:
        """Returns a source's rows, what happened to them, and their key. Call it on every rank."""
        state = ranks.on_main(lambda: (source.times(), source.fingerprint()))
        key = digest([(KEY_VERSION, self.tokenizer_fingerprint, self.encoding.hashed(), partition_tokens), state[1]])
        reading = reading_mark(source, READING)
        name = re.sub(r"[^\w-]+", "_", Path(source.name).name)[:40]
        folder = self.flags.cache / "tokens" / f"{name}-{key}-{reading}"
        if found := ranks.on_main(lambda: self._stored(source, state, folder, key, reading)):
            say(f"Reusing the token cache {found[0]}")
            rows, tally = open_whole_cache(found[0])
            return rows, found[1] or tally, key
        if self.flags.found.reading < READING and self.flags.found.is_resumed:
            warn(f"this run's token cache of {source.name} is gone, so it goes on with today's reading of the files.")
        chunks = folder.with_name(f".chunks-{folder.name}")
        identity = {"key": key, "tokenizer": self.tokenizer_fingerprint, "encoding": self.encoding.hashed()}
        try:
            read = self.read(source, state, chunks)
            rows, tally = cached_rows(folder, identity, read, self.encoder.tally, partition_tokens)
        except UserError as error:
            if self.flags.found.reading == READING:
                raise
            raise UserError(
                f"This run's token cache is gone; restore it, since today's reading stops: {error}"
            ) from None
        if ranks.is_main():
            shutil.rmtree(chunks, ignore_errors=True)
        return rows, tally, key

    def read(self, source: Source, state: tuple[list[int], list[str]], chunks: Path | None) -> Iterator[Row]:
        """Yields the source's rows by today's reading, and fills the encoder's tally."""
        tally = self.encoder.tally = Tally()

        def rows() -> Iterator[Row]:
            records = source.records(self.encoding.layout, tally.warn)
            yield from self.encoder.rows_of(tokenise_on_all_cores(self.encoder, records, chunks))
            if (source.times(), source.fingerprint()) != state:
                raise UserError(f"{source.name} changed while it was read. Run the command again once it is complete.")

        return rows()

    def _stored(
        self, source: Source, state: Any, folder: Path, key: str, reading: str
    ) -> tuple[Path, Tally | None] | None:
        """Returns a whole cache of these rows under another name: an earlier release's, or that of renamed data."""
        is_old_run = self.flags.found.reading < READING
        if folder.exists() and not is_old_run:
            return None
        alike = sorted(folder.parent.glob(f"[!.]*-{key}*"))
        todays = [path for path in alike if path.name.endswith(f"-{reading}")]
        if is_old_run or alike != todays:
            if found := released.load("reading").older_cache(self, source, state, key, reading):
                return found
        if self.flags.found.is_resumed and not folder.exists():
            return next(((path, None) for path in todays if not damage_of(path)), None)
        return None
