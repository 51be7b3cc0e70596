"""The token cache can be trusted, and is the same however it was built."""

import errno
import random
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from common import UserError
from common.data import load_tokenizer, prepare_data, token_ids, workers
from common.data.encode import Encoder
from common.flags import Flags
from tests.tiny import make_pairs, write_jsonl


def content(data):
    return [(row.input_ids.tolist(), row.labels.tolist(), row.origin) for row in data.train], data.stats


@pytest.fixture
def pairs_file(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", make_pairs(60))


def cache_of(tmp_path):
    (folder,) = (tmp_path / "cache" / "tokens").glob("[!.]*")
    return folder


@pytest.mark.parametrize("damage", ["flipped", "rows.arrow", "rows.sizes.npy", "cache.json"])
def test_a_damaged_or_purged_cache_is_built_again(damage, prepare, pairs_file, tmp_path, capsys):
    expected, folder = content(prepare(pairs_file)), cache_of(tmp_path)
    if damage == "flipped":
        stored = bytearray((folder / "rows.arrow").read_bytes())
        stored[len(stored) // 3] ^= 1
        (folder / "rows.arrow").write_bytes(stored)
        with pytest.raises(UserError, match="fails its checksum"):
            prepare(folder)
    else:
        (folder / damage).unlink()
    assert content(prepare(pairs_file)) == expected and "is built again" in capsys.readouterr().out


def test_a_whole_cache_needs_no_write(prepare, pairs_file, tmp_path, monkeypatch):
    expected = content(prepare(pairs_file))

    def refuse(*args, **kwargs):  # permissions do not bind root
        raise OSError(errno.EROFS, "Read-only file system")

    for name in ("mkdir", "touch", "write_bytes"):
        monkeypatch.setattr(Path, name, refuse)
    monkeypatch.setattr("common.data.cache.FileLock", refuse)
    assert content(prepare(pairs_file)) == expected


def test_a_file_that_changes_while_it_is_read_leaves_no_cache(prepare, pairs_file, tmp_path, monkeypatch):
    before, rows_of = pairs_file.read_text(), Encoder.rows_of
    with monkeypatch.context() as patch, pytest.raises(UserError, match="changed while it was read"):
        patch.setattr(Encoder, "rows_of", lambda *args: pairs_file.write_text(before * 2) and rows_of(*args))
        prepare(pairs_file)
    pairs_file.write_text(before)
    assert len(prepare(pairs_file).train) == 60


def test_a_cache_as_data_refuses_the_flags_that_it_cannot_follow(prepare, pairs_file, tmp_path):
    expected, folder = content(prepare(pairs_file, system_prompt="s")), cache_of(tmp_path)
    assert content(prepare(folder)) == content(prepare(folder, system_prompt="s", max_length=999)) == expected
    for name, value in (("max_length", 20), ("system_prompt", "t"), ("train_on", "last")):
        with pytest.raises(UserError, match=f"--{name} cannot change"):
            prepare(folder, **{name: value})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_and_interruptions_change_nothing(prepare, tmp_path, monkeypatch):
    (root := tmp_path / "data").mkdir()
    write_jsonl(root / "a.jsonl", [row | {"id": 1} for row in make_pairs(60)])
    (root / "b.txt").write_text("\n".join(row["response"] for row in make_pairs(200)))
    monkeypatch.setattr("common.data.file_formats.TEXT_PIECE_CHARACTERS", 200)
    expected = content(prepare(root, max_length=50, cache_dir=str(tmp_path / "one chunk")))
    monkeypatch.setattr(workers, "CHUNK_CHARACTERS", 600)
    decode, encode, calls, log = workers._decode, workers._encode, [], tmp_path / "log"

    def logged(*args):
        with log.open("a") as file:
            file.write(".")
        return encode(*args)

    def interrupted(*args):
        calls.append(args)
        if len(calls) == 9:
            raise KeyboardInterrupt
        return decode(*args)

    monkeypatch.setattr(workers, "_encode", logged)
    for count in (1, 3):
        log.write_text("")
        monkeypatch.setattr(workers, "cores", lambda count=count: count)
        assert content(prepare(root, max_length=50, cache_dir=str(tmp_path / str(count)))) == expected
    chunks = len(log.read_text())
    monkeypatch.setattr(workers, "_decode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepare(root, max_length=50)
    damaged = next((tmp_path / "cache" / "tokens").glob(".chunks-*/*"))
    damaged.write_bytes(damaged.read_bytes()[:-1])
    log.write_text("")
    assert content(prepare(root, max_length=50)) == expected and len(log.read_text()) == chunks - 8
    assert not damaged.parent.exists()


@pytest.mark.parametrize(
    "words", [["the ", "River", "\n\n", "  ", "漢字", "🙂", "1234", "<|im_end|>"], ["aaaaaaa", "a"]]
)
def test_a_text_in_pieces_gives_the_tokens_of_the_whole(words, monkeypatch):
    backend = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").backend_tokenizer
    text = "".join(random.Random(0).choices(words, k=30_000))
    monkeypatch.setattr(token_ids, "PIECE_CHARACTERS", 20_000)
    whole = backend.encode(text, add_special_tokens=False)
    assert token_ids.all_token_ids(backend, text).tolist() == whole.ids
    tokens = token_ids.all_tokens(backend, text)
    assert [tuple(tokens.token_to_chars(index)) for index in range(len(tokens))] == whole.offsets


def test_a_transform_changes_or_drops_raw_rows_and_never_gets_a_stale_cache(model_of, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("word,score\nred,1.5\nblue,-2\n")
    flags = Flags(model=str(model_of()), data=str(path), eval_fraction=0, cache_dir=str(tmp_path / "cache"))
    tokenizer, ending = load_tokenizer(flags), ["!"]

    def transform(row):
        return row | {"prompt": "Say", "response": row["word"] + ending[0]} if float(row["score"]) > 0 else None

    fingerprints = set()
    for ending[0], partition_tokens in (("!", None), ("?", None), ("?", 100)):
        data = prepare_data(
            flags, tokenizer, partition_tokens=partition_tokens, transform=transform, columns=("score",)
        )
        (row,) = data.train
        assert tokenizer.decode(row.labels[row.labels >= 0]) == f"red{ending[0]}<|im_end|>"
        assert row.columns == {"score": 1.5} and data.stats.dropped == {"row for which the transform returns None": 1}
        fingerprints.add(data.fingerprint)
    assert len(fingerprints) == 3
    with pytest.raises(UserError, match="(?s)line 2: the transform fails.*KeyError"):
        prepare_data(flags, tokenizer, transform=lambda row: row["typo"])
