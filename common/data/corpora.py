"""Several corpora, raw or prepared, drawn by weight."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from common import ranks, released
from common.console import say, warn
from common.data import claire
from common.data.data_sets import asked_split
from common.data.mixture import Mixture
from common.data.prepare import Data, encoding_of, prepare_data, report, sample_together, warn_of_overlap
from common.data.rows import Row, Rows
from common.data.sources import HELD_OUT_SPLITS, Source, find_all_splits, find_source
from common.data.splits import SPLITS, without_split
from common.data.tally import Tally
from common.data.tokenise import TokenCaches
from common.errors import UserError
from common.files import digest
from common.flags import Flags

MAX_HELD_OUT = 4000


@dataclass
class Corpus:
    name: str
    train: Rows
    held_out: Rows
    fingerprint: str
    weight: float | None = None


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
    if ignored := sorted(flags.given & {*flags.names_with("shapes_rows"), "max_length", "chat_template"}):
        warn(f"{folder} holds tokens already, which --{' and --'.join(ignored)} cannot change.")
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


def _raw_splits(name: str, flags: Flags, held_out: bool) -> dict[str, tuple[list[Path], list[Path]]] | Source:
    """Returns each corpus's training and held-out files, or the source itself if it is one corpus."""
    root = Path(name).expanduser()
    if (root / "cache.json").is_file():
        raise UserError(f"{root} is a token cache, which holds no corpora to weight. Give the raw data instead.")
    find_files, corpus_of = (_find_files, _corpus_of) if flags.found.reading > 1 else released.load("reading").CORPORA
    source = find_files(name, flags, held_out)
    if not source.files or root.is_file():
        return source
    source.leave_out(list(filter(_is_metadata, source.files)), "the corpora's weights")
    with_train = {path.parent for path in source.files if path.name.startswith("train")}
    whole = [path for path in source.files if path.name.split(".")[0] == "full" and path.parent in with_train]
    source.leave_out(whole, "not read, since the folder has a train file")
    source.show()

    splits: dict[str, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for path in source.files:
        folders = path.parent.relative_to(root).parts if root.is_dir() else ()
        corpus, split = corpus_of(source, path, folders)
        corpus = corpus or (root if root.is_dir() else path.parent).resolve().name
        splits[corpus][split in HELD_OUT_SPLITS].append(path)
    return splits


def _find_files(name: str, flags: Flags, held_out: bool) -> Source:
    is_named = asked_split(flags, held_out)
    source = (find_source if is_named else find_all_splits)(name, held_out, flags)
    if flags.eval_data and not held_out:
        evaluated = Path(flags.eval_data).expanduser().resolve()
        inside = [path for path in source.files if path.resolve().is_relative_to(evaluated)]
        others = [path for path in source.files if path not in inside and not _is_metadata(path)]
        source.leave_out(inside if others else [], "in --eval_data, so not trained on")
    return source


def _corpus_of(source: Source, path: Path, folders: tuple[str, ...]) -> tuple[str, str | None]:
    """Returns a file's corpus and its split. A folder is a corpus, and so is each loose file at the top: FR/test/a.txt
    is held out from FR, and news_test.txt from news."""
    split = source.splits[path]
    named = [folder for folder in folders if not split or folder.lower() not in SPLITS]
    stem = path.name.split(".")[0]
    if stem == "full" or len(named) + 1 < len(path.parts) - len(Path(source.name).expanduser().parts):
        stem = ""
    return "/".join(named) or (without_split(stem) if split else stem), split


def _raw(name: str, caches: TokenCaches, language: str | None, tally: Tally, held_out: bool = False) -> list[Corpus]:
    found, corpora = _raw_splits(name, caches.flags, held_out), []
    if isinstance(found, Source):
        sources: dict[str, list[Any]] = {Path(name).name.split(".")[0]: [found, None]}
    else:
        sources = {corpus: [files and Source(corpus, files) for files in both] for corpus, both in found.items()}
    for corpus in _in_language(list(sources), language, name):
        parts = [(Rows([]), ""), (Rows([]), "")]
        for index, source in enumerate(sources[corpus]):
            if source:
                rows, own_tally, key = caches.rows_of(source)
                report(corpus + " (held out)" * index, rows, own_tally)
                tally.add(own_tally)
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
    if flags.mix:
        if language or weights or metadata_csv:
            raise UserError("--language, --weights and --metadata_csv are for --data. With --mix, use --mix_weights.")
        if not held_out_rows:
            flags.eval_fraction, flags.eval_data = 0, None
        data = prepare_data(flags, tokenizer)
        return data, {"all": list(data.held_out)} if len(data.held_out) else {}
    ranks.require_shared(flags.cache, "--cache_dir")
    root, tally = Path(str(flags.data)).expanduser(), Tally()
    csv, caches = Path(metadata_csv) if metadata_csv else None, TokenCaches(flags, tokenizer, encoding_of(flags))
    if claire.is_prepared(root):
        corpora = _prepared(root, flags, tokenizer, language, tally)
    else:
        corpora = _raw(str(flags.data), caches, language, tally)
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
        others = _raw(flags.eval_data, caches, None, Tally(), held_out=True)
        held = {corpus.name: corpus.held_out if len(corpus.held_out) else corpus.train for corpus in others}
        fingerprints += [corpus.fingerprint for corpus in others]
    for corpus, sampled in zip(trained, sample_together([corpus.train for corpus in trained], flags), strict=True):
        corpus.train = sampled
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

    ranks.on_main(lambda: warn_of_overlap([corpus.train for corpus in trained], itertools.chain(*held.values())))
    mixture = Mixture([corpus.train for corpus in trained], [shares[corpus.name] for corpus in trained])
    sizes = mixture.show([corpus.name for corpus in trained])
    fingerprint = digest([fingerprints, mixture.shares.round(12).tolist()])
    return Data(mixture, [row for rows in held.values() for row in rows], tally, fingerprint, sizes), held
