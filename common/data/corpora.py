"""Several corpora, raw or prepared, drawn by weight."""

import copy
import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from common import ranks
from common.checks import Finding
from common.console import say
from common.data import claire
from common.data.data_sets import asked_split
from common.data.findings import findings_of
from common.data.held_out import split_off, without_trained
from common.data.mixture import Mixture
from common.data.prepare import Data, encoding_of, files_key, prepare_data, report, sample_together, stored_files
from common.data.rows import Row, Rows
from common.data.sources import HELD_OUT_SPLITS, Source, find_all_splits, find_source
from common.data.splits import SPLITS, without_split
from common.data.stats import DataStats
from common.data.tokenise import TokenCaches
from common.errors import UserError
from common.files import digest
from common.flags import Flags

MAX_HELD_OUT = 4000
Roles = dict[str, Any]  # a file's name inside its folder -> [its corpus, whether it is held out]; None if it is unread


@dataclass
class Corpus:
    name: str
    train: Rows = field(default_factory=lambda: Rows([]))
    held_out: Rows = field(default_factory=lambda: Rows([]))
    fingerprint: str = ""
    weight: float | None = None

    def add(self, rows: Rows, fingerprint: str, is_held_out: bool) -> None:
        """Takes its training rows, and then its held-out ones."""
        self.fingerprint += fingerprint
        if is_held_out:
            self.held_out = rows
        else:
            self.train = rows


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
    folder: Path, flags: Flags, tokenizer: PreTrainedTokenizerFast, language: str | None, stats: DataStats
) -> list[Corpus]:
    vocab_size = encoding_of(flags).vocab_size
    claire.check_tokenizer(folder, flags.base, tokenizer, vocab_size)
    ignored = sorted(flags.given & {*flags.names_with("shapes_rows"), "max_length", "chat_template"})
    if ignored and not flags.found.record:
        raise UserError(f"{folder} holds tokens already, which --{ignored[0]} cannot change. Remove that flag.")
    prefixes: dict[str, dict[bool, list[str]]] = defaultdict(lambda: defaultdict(list))
    for prefix in claire.prefixes(folder):
        name, is_held_out = claire.corpus_name(prefix)
        prefixes[name][is_held_out].append(prefix)
    corpora = [Corpus(name) for name in _in_language(list(prefixes), language, str(folder))]
    for corpus in corpora:
        for is_held_out, names in sorted(prefixes[corpus.name].items()):
            rows, empty, fingerprint, weight = claire.open_prepared(
                folder, names, vocab_size, tokenizer.eos_token_id, flags
            )
            corpus.add(rows, fingerprint, is_held_out)
            if empty:
                stats.dropped["only padding"] += empty
            if not is_held_out:
                corpus.weight = weight
    if stats.dropped:
        say(f"{folder}: ignored {stats.dropped['only padding']:,} rows that are only padding")
    return corpora


def _is_metadata(path: Path) -> bool:
    return bool(re.fullmatch(r"(.*metadata.*|weights)\.csv|claire_data_groups\.json", path.name, re.IGNORECASE))


def _raw_sources(name: str, flags: Flags, held_out: bool) -> tuple[dict[str, dict[bool, Source]], Roles, list[Finding]]:
    """Returns each corpus's training and held-out source, the role of each file, and any failed check."""
    root = Path(name).expanduser()
    if (root / "cache.json").is_file():
        raise UserError(f"{root} is a token cache, which holds no corpora to weight. Give the raw data instead.")
    source = _find_files(name, flags, held_out)
    if not source.files or root.is_file():
        return {Path(name).name.split(".")[0]: {False: source}}, {}, []
    source.leave_out(list(filter(_is_metadata, source.files)), "the corpora's weights")
    with_train = {path.parent for path in source.files if path.name.startswith("train")}
    unsplit = [path for path in source.files if path.name.split(".")[0] == "full" and path.parent in with_train]
    source.leave_out(unsplit, "not read, since the folder has a train file")
    stored = stored_files(name, flags, held_out)
    source.keep_choice(stored)
    source.show()

    sources: dict[str, dict[bool, Source]] = defaultdict(dict)
    roles: Roles = dict.fromkeys(source.every_file())
    names = {path: inner_name for inner_name, path in source.every_file().items()}
    for path in source.files:
        corpus, is_held_out = roles[names[path]] = stored.get(names[path]) or _role_of(source, path)
        sources[corpus].setdefault(is_held_out, Source(corpus, [])).files.append(path)
    source.files = [path for path in source.files if source.splits[path] not in HELD_OUT_SPLITS]
    return sources, roles, [] if held_out else source.findings()


def _find_files(name: str, flags: Flags, held_out: bool) -> Source:
    is_named = asked_split(flags, held_out)
    source = (find_source if is_named else find_all_splits)(name, held_out, flags)
    if flags.eval_data and not held_out:
        evaluated = Path(flags.eval_data).expanduser().resolve()
        inside = [path for path in source.files if path.resolve().is_relative_to(evaluated)]
        others = [path for path in source.files if path not in inside and not _is_metadata(path)]
        source.leave_out(inside if others else [], "in --eval_data, so not trained on")
    return source


def _role_of(source: Source, path: Path) -> tuple[str, bool]:
    """Returns a file's corpus, and whether it is held out. A folder is a corpus, and so is each loose file at the top:
    FR/test/a.txt is held out from FR, and news_test.txt from news."""
    root = Path(source.name).expanduser()
    split = source.splits[path]
    folders = path.parent.relative_to(root).parts if root.is_dir() else ()
    named = [folder for folder in folders if not split or folder.lower() not in SPLITS]
    stem = path.name.split(".")[0]
    if stem == "full" or len(named) + 1 < len(path.parts) - len(root.parts):
        stem = ""
    if split:
        stem = without_split(stem)
    corpus = "/".join(named) or stem or (root if root.is_dir() else path.parent).resolve().name
    return corpus, split in HELD_OUT_SPLITS


def _raw(
    name: str, caches: TokenCaches, language: str | None, stats: DataStats, held_out: bool = False
) -> tuple[list[Corpus], dict[str, Roles], list[Finding]]:
    """Returns the corpora of raw data, its entry in `Data.files`, and the checks that it fails."""
    sources, roles, findings = _raw_sources(name, caches.flags, held_out)
    corpora = [Corpus(corpus) for corpus in _in_language(list(sources), language, name)]
    for corpus in corpora:
        for is_held_out, source in sorted(sources[corpus.name].items()):
            rows, source_stats, key = caches.rows_of(source)
            report(f"{corpus.name} (held out)" if is_held_out else corpus.name, rows, source_stats)
            stats.add(source_stats)
            findings += findings_of(source_stats, caches.flags)
            corpus.add(rows, key, is_held_out)
    return corpora, {files_key(name, caches.flags, held_out): roles}, findings


def _rows_to_evaluate(held: dict[str, Rows], most: int, seed: int) -> dict[str, list[Row]]:
    """Returns at most `most` held-out rows, shared equally between the corpora."""
    held = {name: rows for name, rows in held.items() if len(rows)}
    each = max(1, most // max(len(held), 1))
    if unused := sum(max(len(rows) - each, 0) for rows in held.values()):
        say(f"Evaluation takes at most {each:,} rows of each corpus, which leaves out {unused:,}.")
    return {name: rows.sample(each, seed).copies() for name, rows in held.items()}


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
            flags = copy.copy(flags)
            flags.eval_fraction = 0
            flags.eval_data = flags.eval_split = None
        data = prepare_data(flags, tokenizer)
        return data, {"all": list(data.held_out)} if len(data.held_out) else {}

    ranks.require_shared(flags.cache, "--cache_dir")
    root = Path(str(flags.data)).expanduser()
    csv = Path(metadata_csv) if metadata_csv else None
    caches = TokenCaches(flags, tokenizer, encoding_of(flags))
    stats = DataStats()
    files: dict[str, Roles] = {}
    findings: list[Finding] = []
    if claire.is_prepared(root):
        corpora = _prepared(root, flags, tokenizer, language, stats)
    else:
        corpora, files, findings = _raw(str(flags.data), caches, language, stats)
        csv = csv or next((path for path in sorted(root.glob("*.csv")) if _is_metadata(path)), None)
    trained = [corpus for corpus in corpora if len(corpus.train)]
    shares = _given_weights(trained, weights, csv)
    trained = [corpus for corpus in trained if shares[corpus.name]]
    if not trained:
        raise UserError(
            f"{flags.data} has no corpus with rows to train on and a weight above 0. Check it, and --weights."
        )
    for corpus, sampled in zip(trained, sample_together([corpus.train for corpus in trained], flags), strict=True):
        corpus.train = sampled

    fingerprints = [corpus.fingerprint for corpus in corpora]
    held = {corpus.name: corpus.held_out for corpus in corpora if len(corpus.held_out)}
    if flags.eval_sources:
        evaluated, evaluated_files, more = _raw(flags.eval_sources[0], caches, None, DataStats(), held_out=True)
        files |= evaluated_files
        findings += more
        fingerprints += [corpus.fingerprint for corpus in evaluated]
        held = {corpus.name: corpus.held_out if len(corpus.held_out) else corpus.train for corpus in evaluated}
    elif held_out_rows and not claire.is_prepared(root):
        for corpus in trained:
            if corpus.name not in held:
                corpus.train, held[corpus.name] = split_off(corpus.train, flags)
    by_corpus = _rows_to_evaluate(held, held_out_rows, flags.seed) if held_out_rows else {}

    drawn = list(itertools.chain(*by_corpus.values()))
    held_out, leak = without_trained(drawn, [corpus.train for corpus in trained], flags)
    kept = set(map(id, held_out))
    by_corpus = {name: [row for row in rows if id(row) in kept] for name, rows in by_corpus.items()}
    mixture = Mixture([corpus.train for corpus in trained], [shares[corpus.name] for corpus in trained])
    sizes = mixture.show([corpus.name for corpus in trained])
    fingerprint = digest([fingerprints, mixture.shares.round(12).tolist()])
    data = Data(mixture, held_out, stats, fingerprint, sizes, False, files, caches.opened, findings + leak)
    return data, {name: rows for name, rows in by_corpus.items() if rows}
