"""Reads extreme files: how time grows with turns, tools and columns, and how fast a file past a limit is refused."""

import gzip
import json
import multiprocessing
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.measure import GB
from benchmarks.models import SMOL, real_or_random
from common import Flags, UserError
from common.console import quiet
from common.data import load_tokenizer, prepare_data

MOST_SECONDS = 15
MOST_GB = 2
EXCHANGE = [{"role": "user", "content": "Is it far?"}, {"role": "assistant", "content": "Two miles."}]


def turns(count: int) -> str:
    return json.dumps({"messages": EXCHANGE * (count // 2)})


def tools(count: int) -> str:
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    listed = [{"name": f"tool_{n}", "description": "Looks up", "parameters": parameters} for n in range(count)]
    return json.dumps({"messages": EXCHANGE, "tools": listed})


def columns(count: int) -> str:
    return "prompt,response," + ",".join(f"c{n}" for n in range(count)) + "\na,b" + ",1" * count


def keys(count: int) -> str:
    return '{"text": "a", ' + "".join(f'"k{n}": 1, ' for n in range(count)) + f'"k{count - 1}": 2}}'


# The file's name, its text for a count, the smaller count, and flags.
GROWING: list[tuple[str, Callable[[int], str], int, dict[str, Any]]] = [
    ("turns.jsonl", turns, 200, {"train_on": "each", "max_length": 512}),
    ("tools.jsonl", tools, 500, {"chat_template": "chatml_tools"}),
    ("columns.csv", columns, 4000, {}),
    ("keys.jsonl", keys, 4000, {}),
]
# The file's name, its first bytes, the byte that fills it, and its MiB.
ENDLESS = [
    ("spaces.txt.gz", b"a", b" ", 4096),
    ("newlines.txt.gz", b"a", b"\n", 1024),
    ("one_line.jsonl.gz", b'{"text": "', b"a", 4096),
]


def read(name: str, flags: Flags) -> None:
    tokenizer, started = load_tokenizer(flags), time.perf_counter()
    try:
        with quiet():
            outcome = f"{len(prepare_data(flags, tokenizer).train)} rows"
    except UserError as error:
        outcome = "refused: " + str(error).replace(str(flags.data), "FILE")[:70]
    seconds = time.perf_counter() - started
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / GB
    verdict = "met" if seconds <= MOST_SECONDS and peak <= MOST_GB else "MISSED"
    print(f"  {name:<22} {seconds:5.1f} s {peak:5.2f} GB  {verdict:<6}  {outcome}", flush=True)


def limits(folder: Path) -> None:
    model = str(real_or_random(SMOL, folder))

    def measure(name: str, path: Path, **more: Any) -> None:
        flags = Flags(model=model, data=str(path), cache_dir=str(folder / "cache"), eval_fraction=0, **more)
        process = multiprocessing.get_context("spawn").Process(target=read, args=(name, flags))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{name} has crashed.")

    print(f"  The target for each file: {MOST_SECONDS} s and {MOST_GB} GB")
    for name, text_of, count, flags in GROWING:
        for size in (count, 10 * count):
            (folder / name).write_text(text_of(size))
            measure(f"{size:,} {Path(name).stem}", folder / name, **flags)
    for name, start, filler, mebibytes in ENDLESS:
        (folder / name).write_bytes(gzip.compress(start) + gzip.compress(filler * 2**20) * mebibytes)
        measure(name, folder / name)
    (folder / "loop.jinja").write_text("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
    measure("a template that loops", folder / "turns.jsonl", chat_template=str(folder / "loop.jinja"))
    (folder / "digits.json").write_text('[{"text": "a", "id": ' + "7" * 5000 + "}]")
    measure("5,000 digits", folder / "digits.json")
