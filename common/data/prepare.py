"""From the data flags to rows to train on and rows to hold out. Every recipe gets its data here."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerFast

from common import ranks
from common.checks import Finding
from common.console import quiet, say, warn
from common.data.cache import open_cache
from common.data.columns import Layout
from common.data.data_sets import asked_split
from common.data.encode import TokenizeOptions
from common.data.findings import findings_of
from common.data.held_out import split_off, without_trained
from common.data.jllm import is_jllm_cache, open_jllm_cache
from common.data.mixture import ExactMixture, parse_weights
from common.data.rows import Row, Rows, Sizes
from common.data.sources import Source, find_source
from common.data.stats import DataStats
from common.data.tokenise import TokenCaches
from common.data.tokenizer import vocab_size
from common.data.transform import Transform, Transformed
from common.errors import UserError
from common.files import read_json
from common.flags import Flags


@dataclass
class Data:
    """A run's rows to train on and to hold out, with what is known about them."""

    train: Any  # Rows, or a Mixture of them
    held_out: Rows | list[Row]
    stats: DataStats
    fingerprint: str
    sizes: Sizes
    is_grouped: bool = False
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # for each folder or glob, what each file is to it
    token_caches: dict[str, str] = field(default_factory=dict)  # each key -> the name of its cache
    findings: list[Finding] = field(default_factory=list)  # the checks that it fails
    new_tokens: int = 0  # the most that the run writes behind each prompt, if it samples its own answers

    @property
    def longest(self) -> int:
        """The most tokens in one sequence, held-out ones included. A group has several sequences."""
        trained = self.stats.longest if self.is_grouped else max(self.sizes.lengths, default=0)
        held_out = (len(member) for row in self.held_out for member in row.members())
        return max([trained, *held_out]) + self.new_tokens

    def max_tokens(self, rows: int, flags: Flags) -> int:
        """The most tokens that a micro-batch of this many rows can hold."""
        assumed = flags.max_length or flags.window_length  # in a plan without data
        longest = sorted(self.sizes.lengths.items(), reverse=True)[:rows]
        lengths = [length + self.new_tokens for length, count in longest for _ in range(min(count, rows))]
        return sum(lengths[:rows]) or assumed * rows


def encoding_of(
    flags: Flags, drop_long: bool = False, prompts_suffice: bool = False, group: tuple[str, ...] = ()
) -> TokenizeOptions:
    """Collects the flags that shape rows."""
    try:
        dict(**json.loads(flags.chat_template_kwargs or "{}"))
    except (ValueError, TypeError):
        raise UserError(
            """--chat_template_kwargs must be a JSON object, such as '{"enable_thinking": false}'."""
        ) from None
    fields = flags.prompt_field, flags.response_field, flags.text_field
    return TokenizeOptions(
        Layout(*fields, flags.split_text, prompts_suffice, flags.encoding, group, flags.messages_field),
        flags.max_length or flags.window_length,
        vocab_size=max(vocab_size(flags), max(flags.found.added_tokens, default=0) + 1),
        system_prompt=flags.system_prompt,
        skip_bad_rows=flags.skip_bad_rows,
        drop_long=drop_long,
        train_on=flags.train_on,
        chat_template_kwargs=flags.chat_template_kwargs,
        keep_control_tokens=flags.keep_control_tokens,
        keeps_long=flags.max_length is None,
    )


def _for_sampling(encoding: TokenizeOptions, flags: Flags, new_tokens: int) -> TokenizeOptions:
    """Returns the options for rows that are prompts: each ends with the answer that the data expects, or a
    stand-in, and leaves room for `new_tokens` within --max_length."""
    if flags.train_on == "all":
        raise UserError("This recipe writes one answer for each row. Give --train_on last or each.")
    if flags.max_length and flags.max_length < new_tokens + 2:
        raise UserError(f"--max_length leaves no room for a prompt beside {new_tokens:,} new tokens. Raise it.")
    return replace(
        encoding,
        layout=replace(encoding.layout, prompts_suffice=True),
        max_length=flags.max_length - new_tokens if flags.max_length else encoding.max_length,
        drop_long=True,
        train_on=flags.train_on or "last",
        asks=True,
    )


def source_of(name: str, flags: Flags, held_out: bool = False) -> Source:
    """Returns the files that this run reads for --data, or for a `held_out` --eval_data."""
    source = find_source(name, held_out, flags)
    if source.splits and not held_out and flags.eval_data and Path(flags.eval_data).expanduser().exists():
        evaluated = {path.resolve() for path in find_source(flags.eval_data, True, flags).files}
        both = [path for path in source.files if path.resolve() in evaluated]
        if len(both) < len(source.files):
            source.leave_out(both, "in --eval_data, so not trained on")
        source.guessed = [path for path in source.guessed if path.resolve() not in evaluated]
    source.keep_choice(stored_files(name, flags, held_out))
    return source


def files_key(name: str, flags: Flags, held_out: bool) -> str:
    """Returns a source's key in `Data.files`. It does not hold the name, since data may move."""
    names = flags.eval_sources if held_out else flags.train_sources
    return f"{'held out' if held_out else 'train'} {names.index(name) if name in names else 0}"


def stored_files(name: str, flags: Flags, held_out: bool) -> dict[str, Any]:
    """Returns what each file of a source was to the stored run."""
    return flags.found.record.get("data_files", {}).get(files_key(name, flags, held_out), {})


def check_ready_rows(
    name: str, flags: Flags, rows: Rows, stats: DataStats, made_with: dict[str, Any], held_out: bool
) -> None:
    """Refuses the flags that rows which are tokens already cannot follow, unless they were `made_with` them."""
    made_with = {"train_on": "all"} | made_with | made_with.get("layout", {})
    values = {name: getattr(flags, name) for name in flags.names_with("shapes_rows")}
    ignored = [name for name, value in values.items() if value not in (getattr(Flags, name), made_with.get(name))]
    split = asked_split(flags, held_out)
    if split and not flags.found.record:
        raise UserError(
            f"{name} holds tokens already, and has no split {split}. Remove the flag, or give the raw data."
        )
    longest = max(ranks.on_main(rows.sizes).lengths, default=0)
    was_cut = any("--max_length" in what or "windows" in what for what in stats.dropped + stats.notes)
    limit = None if "max_length" in flags.found.left_open else flags.max_length
    if limit and (longest > limit + 1 or (was_cut and longest < limit != made_with.get("max_length"))):
        ignored.append("max_length")
    if not ignored:
        return
    message = f"{name} holds tokens already, which --{' and --'.join(ignored)} cannot change."
    if not flags.found.is_resumed:
        raise UserError(f"{message} Remove that flag, or give the raw data.")
    warn(message)


class Opened(NamedTuple):
    """The rows of one source."""

    rows: Rows
    stats: DataStats
    fingerprint: str
    files: dict[str, dict[str, Any]]  # its entry in `Data.files`
    findings: list[Finding]


def _open(
    name: str, caches: TokenCaches, partition_tokens: int | None, held_out: bool, transform: Transform | None = None
) -> Opened:
    files, findings = {}, []
    path, flags = Path(name).expanduser(), caches.flags
    needs_raw_rows = transform or caches.encoding.columns or caches.encoding.layout.prompts_suffice
    if needs_raw_rows and ((path / "cache.json").is_file() or is_jllm_cache(path)):
        raise UserError(f"{name} holds tokens already, and this recipe reads the raw rows. Give the raw data.")
    if (path / "cache.json").is_file():
        manifest = read_json(path / "cache.json")
        if manifest.get("tokenizer") != caches.tokenizer_fingerprint:
            raise UserError(f"{path} was made with another tokenizer or template. Give the raw data instead.")
        (rows, stats), fingerprint = open_cache(path), manifest["key"]
        check_ready_rows(name, flags, rows, stats, manifest.get("encoding", {}), held_out)
    elif is_jllm_cache(path):
        rows, stats, fingerprint = open_jllm_cache(path, caches.encoder.tokenizer, caches.encoding.vocab_size)
        check_ready_rows(name, flags, rows, stats, {}, held_out)
    else:
        if not path.exists():
            with quiet():  # one rank downloads, and the others wait
                ranks.on_main(lambda: source_of(name, flags, held_out).name)
        source = source_of(name, flags, held_out)
        source.show()
        files = {files_key(name, flags, held_out): source.choice()}
        if not held_out:
            findings = source.findings()
        if transform:
            source = Transformed(source, transform, caches.encoding.layout)
        rows, stats, fingerprint = caches.rows_of(source, partition_tokens)
    report(name, rows, stats)
    return Opened(rows, stats, fingerprint, files, findings + findings_of(stats, flags))


def report(name: str, rows: Rows, stats: DataStats) -> None:
    """Prints how many rows a source gave, and what was dropped, changed or unused. No rows at all is an error."""
    lines = stats.lines(len(rows))
    if not len(rows):
        fix = "" if any(". " in line for line in lines) else " Check the file."
        raise UserError("\n".join([f"{name} has no rows to train on.{fix}", *lines]))
    say("\n".join([f"{name}: {len(rows):,} rows", *lines]))


def prepare_data(
    flags: Flags,
    tokenizer: PreTrainedTokenizerFast,
    drop_long: bool = False,
    partition_tokens: int | None = None,
    group: tuple[str, ...] = (),
    transform: Transform | None = None,
    columns: tuple[str, ...] = (),
    new_tokens: int = 0,
) -> Data:
    """Reads --data or --mix, and --eval_data, through the token cache. Call it on every rank. With `partition_tokens`
    the cache is partitioned parquet, and only one partition is in memory at a time. `group` names columns with
    several answers to one prompt, which then make one row. `transform` changes each raw row before it is read, or
    drops it by returning None. The numbers in `columns` reach `batch.columns`. `new_tokens` says that the run samples
    answers of up to that length, so prompts alone are enough."""
    if tokenizer is None:  # a plan from config.json alone
        return Data(Rows([]), [], DataStats(), "", Sizes(), new_tokens=new_tokens)
    columns = (columns,) if isinstance(columns, str) else tuple(columns)
    ranks.require_shared(flags.cache, "--cache_dir")
    encoding = replace(encoding_of(flags, drop_long, group=group), columns=columns)
    if new_tokens:
        encoding = _for_sampling(encoding, flags, new_tokens)
    caches = TokenCaches(flags, tokenizer, encoding)
    names = flags.train_sources
    if flags.data_revision and all(Path(name).expanduser().exists() for name in names):
        raise UserError(f"--data_revision is for data sets on the hub, and {names[0]} is a local path. Remove it.")
    weights = parse_weights(flags.mix_weights, len(names)) if flags.mix_weights else None
    opened = [_open(name, caches, partition_tokens, False, transform) for name in names]
    evaluated = [_open(name, caches, None, True, transform) for name in flags.eval_sources]
    sets = sample_together([source.rows for source in opened], flags)
    stats = DataStats()
    for source in opened:
        stats.add(source.stats)

    held_out: Rows | list[Row]
    if len(evaluated) == 1:
        held_out = evaluated[0].rows
    elif evaluated:
        held_out = [row for source in evaluated for row in source.rows]
    else:
        splits = [split_off(rows, flags) for rows in sets]
        sets = [rest for rest, _ in splits]
        held_out = [row for _, held in splits for row in held.copies()]
    held_out, findings = without_trained(held_out, sets, flags)
    findings += [finding for source in opened + evaluated for finding in source.findings]

    train: Rows | ExactMixture
    if len(sets) == 1:
        train, sizes = sets[0], ranks.on_main(sets[0].sizes)
    else:
        train = mixture = ExactMixture(sets, weights or [len(rows) for rows in sets])
        sizes = ranks.on_main(lambda: mixture.show(names))
    fingerprint = "".join(source.fingerprint for source in opened + evaluated)
    files = {key: choice for source in opened + evaluated for key, choice in source.files.items()}
    return Data(train, held_out, stats, fingerprint, sizes, bool(group), files, caches.opened, findings, new_tokens)


def sample_together(sets: list[Rows], flags: Flags) -> list[Rows]:
    """Keeps --max_samples rows in all, of each set its share."""
    if not flags.max_samples:
        return sets
    total = sum(map(len, sets))
    return [rows.sample(max(1, round(flags.max_samples * len(rows) / total)), flags.seed) for rows in sets]


def held_out_rows(name: str, flags: Flags, tokenizer: PreTrainedTokenizerFast, **changes: Any) -> Rows:
    """Reads a file as --eval_data is read, with any `changes` to the `TokenizeOptions`."""
    caches = TokenCaches(flags, tokenizer, replace(encoding_of(flags), **changes))
    return _open(name, caches, None, held_out=True).rows
