"""Several corpora, raw or prepared, drawn by weight."""

import dataclasses
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerFast

from common import ranks
from common.console import say
from common.data import claire
from common.data.encode import Tally
from common.data.prepare import Data, encoding_of, prepare_data, report, tokenise
from common.data.rows import Row, Rows, Sizes
from common.data.sources import Source, find_source
from common.errors import UserError
from common.files import digest
from common.flags import Flags

DRAWS_IN_BLOCK = 4096
MAX_HELD_OUT = 4000


@dataclass
class Corpus:
    name: str
    train: Rows
    held_out: Rows
    fingerprint: str
    weight: float | None = None


class Mixture:
    """Draws rows from several corpora by weight. Each corpus is read in its own shuffled passes, and an epoch has as
    many rows as the corpora have together."""

    def __init__(self, corpora: list[Rows], weights: list[float]) -> None:
        self.corpora, self.shares = corpora, np.array(weights) / sum(weights)
        self._draws = functools.lru_cache(maxsize=2)(self._draw)
        self._drawn_before: dict[int, list[np.ndarray]] = defaultdict(lambda: [np.zeros(len(corpora), dtype=np.int64)])

    def __len__(self) -> int:
        return sum(map(len, self.corpora))

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain(*self.corpora)

    def _draw(self, seed: int, block: int) -> np.ndarray:
        return np.random.default_rng([seed, block, 5]).choice(len(self.corpora), DRAWS_IN_BLOCK, p=self.shares)

    def shuffled(self, seed: int, epoch: int, start: int, stop: int) -> list[Row]:
        """Returns the rows at places start..stop of an epoch."""
        rows, before = [], self._drawn_before[seed]
        for place in range(epoch * len(self) + start, epoch * len(self) + min(stop, len(self))):
            block, offset = divmod(place, DRAWS_IN_BLOCK)
            while len(before) <= block:
                before.append(before[-1] + np.bincount(self._draws(seed, len(before) - 1), minlength=len(self.corpora)))
            draws = self._draws(seed, block)
            corpus = int(draws[offset])
            passes, index = divmod(
                int(before[block][corpus] + (draws[:offset] == corpus).sum()), len(self.corpora[corpus])
            )
            rows += self.corpora[corpus].shuffled(seed, passes, index, index + 1)
        return rows


def _in_language(names: list[str], language: str | None, place: str) -> list[str]:
    if not language:
        return names
    patterns = {code: rf"{re.escape(code.strip())}(?![a-z])" for code in language.split(",")}
    for code, pattern in patterns.items():
        if not any(re.match(pattern, name, re.IGNORECASE) for name in names):
            raise UserError(
                f"--language {code} matches no corpus in {place}. Names must start with it; they are: "
                f"{', '.join(names)}."
            )
    return [name for name in names if re.match("|".join(patterns.values()), name, re.IGNORECASE)]


def _prepared(
    folder: Path, flags: Flags, tokenizer: PreTrainedTokenizerFast, language: str | None, tally: Tally
) -> list[Corpus]:
    vocab_size = encoding_of(flags).vocab_size
    claire.check_tokenizer(folder, flags.model, tokenizer, vocab_size)
    splits: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for prefix in claire.prefixes(folder):
        name, held_out = claire.corpus_name(prefix)
        splits[name][held_out].append(prefix)
    corpora = []
    for name in _in_language(list(splits), language, str(folder)):
        train, held = (
            claire.open_prepared(folder, own, vocab_size, tokenizer.eos_token_id) if own else (Rows([]), 0, "", None)
            for own in splits[name]
        )
        if empty := train[1] + held[1]:
            tally.dropped["only padding"] += empty
        corpora.append(Corpus(name, train[0], held[0], train[2] + held[2], train[3]))
    if tally.dropped:
        say(f"{folder}: ignored {tally.dropped['only padding']:,} rows that are only padding")
    return corpora


def _is_metadata(path: Path) -> bool:
    return bool(re.fullmatch(r"(.*metadata.*|weights)\.csv|claire_data_groups\.json", path.name, re.IGNORECASE))


def _raw_splits(name: str, held_out: bool = False) -> dict[str, tuple[list[Source], list[Source]]]:
    """Returns each corpus's training and held-out sources. A folder is a corpus, and so is each loose file at the top,
    unless it is named as a split."""
    source, root = find_source(name, held_out), Path(name).expanduser()
    if (root / "cache.json").is_file():
        raise UserError(f"{root} is a token cache, which holds no corpora to weight. Give the raw data instead.")
    if not source.files or root.is_file():
        return {Path(name).name.split(".")[0]: ([source], [])}
    files = [path for path in source.files if not _is_metadata(path)]
    splits: dict[str, tuple[list[Source], list[Source]]] = defaultdict(lambda: ([], []))
    for path in files:
        stem = path.name.split(".")[0]
        split = re.match(r"(train|full|test|dev|valid|validation|val)(?![a-z])", stem.lower())
        corpus = path.parent.relative_to(root).as_posix() if root.is_dir() else "."
        if corpus == ".":
            corpus = path.parent.resolve().name if split else stem
        if stem == "full" and any(other.parent == path.parent and other.name.startswith("train") for other in files):
            say(f"{path}: not read, since the folder has a train file")
            continue
        sources = splits[corpus][bool(split and split[1] not in ("train", "full"))]
        sources[:] = [Source(corpus, [*(sources[0].files if sources else []), path])]
    return splits


def _raw(
    name: str,
    flags: Flags,
    tokenizer: PreTrainedTokenizerFast,
    language: str | None,
    tally: Tally,
    held_out: bool = False,
) -> list[Corpus]:
    splits, corpora = _raw_splits(name, held_out), []
    for corpus in _in_language(list(splits), language, name):
        parts = [(Rows([]), ""), (Rows([]), "")]
        for index, sources in enumerate(splits[corpus]):
            for source in sources:
                rows, own_tally, key = tokenise(source, flags, tokenizer, encoding_of(flags))
                report(corpus + " (held out)" * index, rows, own_tally)
                tally.dropped += own_tally.dropped
                tally.notes += own_tally.notes
                tally.stop_tokens |= own_tally.stop_tokens
                parts[index] = rows, key
        corpora.append(Corpus(corpus, parts[0][0], parts[1][0], parts[0][1] + parts[1][1]))
    return corpora


def _given_weights(corpora: list[Corpus], weights: str | None, csv: Path | None) -> dict[str, float]:
    names = [corpus.name for corpus in corpora]
    if weights:
        try:
            pairs = [entry.rpartition("=") for entry in weights.split(",")]
            given = {name.strip(): claire.parse_weight(weight) for name, _, weight in pairs}
        except ValueError as error:
            raise UserError(f"--weights must look like NAME=2,OTHER=1 ({error}).") from None
        if unknown := sorted(set(given) - set(names)):
            raise UserError(f"--weights names {unknown}, but the corpora are: {', '.join(names)}.")
    elif csv:
        say(f"Weights from {csv}")
        given = claire.weights_from_csv(csv)
    else:
        return {corpus.name: len(corpus.train) if corpus.weight is None else corpus.weight for corpus in corpora}
    if missing := [name for name in names if name not in given]:
        raise UserError(
            f"{'--weights' if weights else csv} gives no weight for {', '.join(missing)}. Add one; 0 leaves "
            "a corpus out."
        )
    return given


def prepare_corpora(
    flags: Flags,
    tokenizer: PreTrainedTokenizerFast,
    language: str | None,
    weights: str | None,
    metadata_csv: str | None,
    held_out_rows: int = MAX_HELD_OUT,
) -> tuple[Data, dict[str, list[Row]]]:
    """Returns the mixture, and each corpus's held-out rows: `held_out_rows` at most, shared equally between them."""
    if tokenizer is None:
        return prepare_data(flags, None), {}
    ranks.require_shared(flags.cache, "--cache_dir")
    root, tally = Path(str(flags.data)).expanduser(), Tally()
    csv = Path(metadata_csv) if metadata_csv else None
    if claire.is_prepared(root):
        corpora = _prepared(root, flags, tokenizer, language, tally)
    else:
        corpora = _raw(str(flags.data), flags, tokenizer, language, tally)
        csv = csv or next((path for path in sorted(root.glob("*.csv")) if _is_metadata(path)), None)
    trained = [corpus for corpus in corpora if len(corpus.train)]
    shares = _given_weights(trained, weights, csv)
    trained = [corpus for corpus in trained if shares[corpus.name]]
    if not trained:
        raise UserError(
            f"{flags.data} has no corpus with rows to train on and a weight above 0. Check it, and --weights."
        )

    held: dict[str, Any] = {corpus.name: corpus.held_out for corpus in corpora if len(corpus.held_out)}
    fingerprints = [corpus.fingerprint for corpus in corpora]
    if flags.eval_data:
        others = _raw(flags.eval_data, flags, tokenizer, None, Tally(), held_out=True)
        held = {corpus.name: corpus.held_out if len(corpus.held_out) else corpus.train for corpus in others}
        fingerprints += [corpus.fingerprint for corpus in others]
    total = sum(len(corpus.train) for corpus in trained)
    for corpus in trained:
        if flags.max_samples:
            corpus.train = corpus.train.sample(max(1, round(flags.max_samples * len(corpus.train) / total)), flags.seed)
        if held_out_rows and not flags.eval_data and corpus.name not in held and not claire.is_prepared(root):
            corpus.train, held[corpus.name] = corpus.train.hold_out(flags.eval_fraction, flags.seed)
    held = {name: rows for name, rows in held.items() if len(rows) and held_out_rows}
    each = max(1, held_out_rows // max(len(held), 1))
    if held_out_rows and (unused := sum(max(len(rows) - each, 0) for rows in held.values())):
        say(f"Evaluation takes at most {each:,} rows of each corpus, which leaves out {unused:,}.")
    held = {
        name: rows[:each] if isinstance(rows, list) else rows.sample(each, flags.seed).copies()
        for name, rows in held.items()
    }

    mixture = Mixture([corpus.train for corpus in trained], [shares[corpus.name] for corpus in trained])
    sizes = Sizes()
    say(f"{'corpus':<28} {'rows':>10} {'tokens':>14} {'weight':>8} {'passes an epoch':>16}")
    for corpus, share in zip(trained, mixture.shares, strict=True):
        own = corpus.train.sizes()
        sizes = dataclasses.replace(
            sizes, lengths=sizes.lengths + own.lengths, trained_tokens=sizes.trained_tokens + own.trained_tokens
        )
        say(
            f"{corpus.name:<28} {len(corpus.train):>10,} {own.tokens:>14,} {share:>8.1%} "
            f"{share * len(mixture) / len(corpus.train):>16.2f}"
        )
    fingerprint = digest([fingerprints, mixture.shares.round(12).tolist()])
    return Data(mixture, [row for rows in held.values() for row in rows], tally, fingerprint, sizes), held
