"""Lit-Claire's prepared folders (LITPKDS files with their metadata), and the corpus weights of its CSV."""

import functools
import io
import json
import re
import struct
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerFast

from common import ranks
from common.checks import Finding, require_accepted
from common.data.opening import open_text
from common.data.rows import Row, Rows
from common.data.tables import read_table
from common.errors import BadRow, UserError
from common.files import digest, file_digest, read_json
from common.flags import Flags
from common.hub import model_folder
from common.origin import ModelSource

HEADER = struct.Struct("<7sQBQ")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
PADDING = -1
METADATA = "_metadata.json"
LANGUAGE_SHARES = {"fr": 0.663, "en": 0.337}
DISCOUNTS = {"AssembleeNationale": 4, "MediaSum": 16, "Europarl": 2}


def is_prepared(folder: Path) -> bool:
    """Whether Lit-Claire prepared this folder."""
    return folder.is_dir() and (any(folder.glob("*_[0-9]*.bin")) or (folder / "lit_config.json").exists())


def prefixes(folder: Path) -> list[str]:
    """Returns the names that the folder's sets of files begin with."""
    found = sorted(path.name.removesuffix(METADATA) for path in folder.glob(f"*{METADATA}"))
    for path in folder.glob("*.bin"):
        if path.name.rpartition("_")[0] not in found:
            raise UserError(f"{path} has no {path.name.rpartition('_')[0]}{METADATA}. Prepare that corpus again.")
    return found


def corpus_name(prefix: str) -> tuple[str, bool]:
    """Returns a prefix's corpus, and whether it is held out: `FR--Meetings--TEST` is that part of `FR/Meetings`."""
    held_out = "--TEST" in prefix or "--DEV" in prefix
    return re.sub(r"--(TRAIN|TEST|DEV)$", "", prefix).replace("--", "/"), held_out


class PackedFiles:
    """All the files of one prefix, as one partition. Rows are read from disk one at a time."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self.metadata = read_json(folder / f"{prefix}{METADATA}")
        self.width = self.metadata.get("block_size") or read_json(folder / "lit_config.json")["block_size"] + 1
        # The whole name must match, or a prefix that begins another would take both sets of files.
        self.paths = sorted(
            path for path in folder.iterdir() if re.fullmatch(rf"{re.escape(prefix)}_\d{{10}}\.bin", path.name)
        )
        if len(self.paths) != self.metadata.get("num_files", len(self.paths)) or not self.paths:
            raise UserError(
                f"{folder / prefix}{METADATA} counts {self.metadata.get('num_files')} .bin files, but there are "
                f"{len(self.paths)}. Restore the missing ones, or prepare that corpus again."
            )
        self.dtypes, counts = zip(*map(self._header, self.paths), strict=True)
        self.bounds = np.cumsum([0, *counts])
        self.lengths = np.empty(0, dtype=np.int32)

    def _header(self, path: Path) -> tuple[np.dtype, int]:
        with path.open("rb") as file:
            head = file.read(HEADER.size)
        fix = "Copy it again, or prepare that corpus again."
        if len(head) < HEADER.size:
            raise UserError(f"{path} is too short even for its header: its preparation did not finish. {fix}")
        magic, version, code, elements = HEADER.unpack(head)
        if (magic, version) != (b"LITPKDS", 1) or code not in DTYPES:
            raise UserError(f"{path} has a bad header: {magic!r}, version {version}, type {code}, not LITPKDS 1. {fix}")
        dtype, size = np.dtype(DTYPES[code]), path.stat().st_size
        if size != HEADER.size + elements * dtype.itemsize:
            wanted = HEADER.size + elements * dtype.itemsize
            raise UserError(
                f"{path} is too {'short' if size < wanted else 'long'}: {size:,} bytes, and its header promises "
                f"{wanted:,}. {fix}"
            )
        if elements % self.width:
            raise UserError(f"{path} holds {elements:,} tokens, which are not rows of {self.width}. Check block_size.")
        return dtype, elements // self.width

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def row(self, index: int) -> Row:
        file = int(self.bounds.searchsorted(index, side="right")) - 1
        number, dtype = index - int(self.bounds[file]), self.dtypes[file]
        ids = np.fromfile(
            self.paths[file], dtype, self.lengths[index], offset=HEADER.size + number * self.width * dtype.itemsize
        )
        return Row.of(ids, ids, f"{self.paths[file]}, row {number + 1}")

    def few_rows(self, indices: np.ndarray) -> list[Row]:
        return [self.row(index) for index in indices.tolist()]

    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        return self.lengths, np.maximum(self.lengths - 1, 0)

    def scan(self, vocab_size: int, eos: int, flags: Flags) -> tuple[np.ndarray, str]:
        """Checks the files, and returns each row's length without its padding, and a fingerprint."""
        lengths, endings = [], set()
        for path, dtype in zip(self.paths, self.dtypes, strict=True):
            rows = np.fromfile(path, dtype, offset=HEADER.size).astype(np.int64).reshape(-1, self.width)
            real = rows != PADDING
            if rows.max(initial=0) >= vocab_size:
                raise UserError(
                    f"{path} holds the id {rows.max()}, but the model has {vocab_size} tokens: the data was prepared "
                    "with another tokenizer. Give the model that it was prepared for, or the raw corpora."
                )
            if rows.min(initial=0) < PADDING or (real[:, 1:] > real[:, :-1]).any():
                raise UserError(f"{path} has negative ids other than padding at the end of a row. Prepare it again.")
            lengths.append(real.sum(1))
            padded = (lengths[-1] > 0) & (lengths[-1] < self.width)
            endings |= set(rows[padded, lengths[-1][padded] - 1].tolist())
        if endings and eos not in endings and not flags.found.record:
            message = f"No row of {self.paths[0]} and its like ends with this tokenizer's EOS."
            fix = "Give the model that the data was prepared for, or the raw corpora."
            require_accepted([Finding("tokenizer", f"{message} {fix}")], flags.accept)
        return np.concatenate(lengths).astype(np.int32), digest([file_digest(path) for path in self.paths])


def open_prepared(
    folder: Path, own_prefixes: list[str], vocab_size: int, eos: int, flags: Flags
) -> tuple[Rows, int, str, float | None]:
    """Returns a corpus's rows, the count of those that are only padding, a fingerprint, and its stored weight."""
    parts, fingerprints = [PackedFiles(folder, prefix) for prefix in own_prefixes], []
    for part in parts:
        part.lengths, fingerprint = ranks.on_main(functools.partial(part.scan, vocab_size, eos, flags))
        fingerprints.append(fingerprint)
    empty = np.flatnonzero(np.concatenate([part.lengths for part in parts]) < 2)
    rates = [part.metadata.get("sampling_rate") for part in parts]
    return (
        Rows(parts, without=empty),
        len(empty),
        digest(fingerprints),
        None if None in rates else sum(map(float, rates)),
    )


def check_tokenizer(folder: Path, model: ModelSource, tokenizer: PreTrainedTokenizerFast, vocab_size: int) -> None:
    """Refuses data that was prepared with another tokenizer, judging by the files that Lit-Claire leaves beside it."""

    def stated(path: Path) -> dict[str, Any]:
        return read_json(path) if path.exists() else {}

    def text(token: Any) -> Any:
        return token.get("content") if isinstance(token, dict) else token

    theirs, ours = (stated(place / "tokenizer_config.json") for place in (folder, model_folder(model)))
    differences = [
        f"{name} is {text(theirs[name])}, not {text(ours.get(name) or getattr(tokenizer, name))}"
        for name in ("bos_token", "eos_token")
        if theirs.get(name) and text(theirs[name]) != text(ours.get(name) or getattr(tokenizer, name))
    ]
    for index, token in theirs.get("added_tokens_decoder", {}).items():
        if tokenizer.backend_tokenizer.id_to_token(int(index)) != text(token):
            differences.append(
                f"id {index} is {text(token)}, not {tokenizer.backend_tokenizer.id_to_token(int(index))}"
            )
    lit = stated(folder / "lit_config.json")
    sizes = {lit[key] for key in ("vocab_size", "padded_vocab_size") if lit.get(key)}
    if sizes and sizes.isdisjoint({vocab_size, len(tokenizer)}):
        differences.append(f"the vocabulary has {max(sizes)} tokens, not {vocab_size}")
    if differences:
        raise UserError(
            f"{folder} was prepared with another tokenizer than that of {model.name}: there {differences[0]}. "
            "Give the model that it was prepared for, or the raw corpora."
        )


def weights_from_csv(path: Path) -> dict[str, float]:
    """Returns each corpus's weight: a `weight` column as it is, or Lit-Claire's sampling rates, in percent."""
    try:
        with open_text(path, json.detect_encoding(path.read_bytes())) as file:
            text = file.read()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check --metadata_csv.") from None
    header = re.search(
        r"(?im)^.*\b(dataset|corpus|name)\b.*\b(weight|words)\b.*$|^.*\bweight\b.*\b(dataset|corpus|name)\b.*$", text
    )
    if not header:
        raise UserError(f"{path} needs the columns dataset and weight, or Lit-Claire's columns. Add a header line.")
    delimiter = max(",;\t", key=header[0].count)
    sizes, languages = {}, {}
    for record in read_table(path, io.StringIO(text), text.count("\n", 0, header.start()), delimiter):
        try:
            if isinstance(record.value, BadRow):
                raise record.value
            row = {key: value.strip() for key, value in record.value.items()}
            name = row.get("dataset") or row.get("corpus") or row["name"]
            if name in sizes:
                raise BadRow(f"{name} is listed twice")
            if "weight" in row:
                sizes[name] = parse_weight(row["weight"].replace(",", ".") if delimiter == ";" else row["weight"])
                continue
            spontaneous = {"true": True, "false": False, "1": True, "0": False}[row["spontaneous"].lower()]
            sizes[name] = (int(row["words"]) + int(row["turns"])) / (1 if spontaneous else 4)
            sizes[name] /= next((discount for part, discount in DISCOUNTS.items() if part in name), 1)
            languages[name] = row["language"].lower()
            LANGUAGE_SHARES[languages[name]]
        except (BadRow, KeyError, ValueError) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise UserError(f"{record.origin}: {cause}. Fix the row, or give each corpus a weight column.") from None
    totals: dict[str, float] = defaultdict(float)
    for name, language in languages.items():
        totals[language] += sizes[name]  # whole and split rows alike, as Lit-Claire counts
    rates = sizes | {name: 100 * LANGUAGE_SHARES[lang] * sizes[name] / totals[lang] for name, lang in languages.items()}
    weights = {name: rate for name, rate in rates.items() if not name.endswith(("/TRAIN", "/TEST", "/DEV"))}
    weights |= {name.removesuffix("/TRAIN"): rate for name, rate in rates.items() if name.endswith("/TRAIN")}
    groups_file, groups = path.with_name("claire_data_groups.json"), defaultdict(list)
    for member, group in (read_json(groups_file) if groups_file.exists() else {}).items():
        groups[group].append(weights.get(member, 0))
    return {group: sum(members) for group, members in groups.items()} | weights


def parse_weight(text: str) -> float:
    weight = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= weight < np.inf:
        raise ValueError(f"the weight {text} is negative or not finite")
    return weight
