"""Tokenising against the first release and against `datasets.map`, and its memory."""

import contextlib
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.measure import GB, ROOT, shared_file, verdict
from benchmarks.models import SMOL, real_or_random
from common.data.opening import MAX_ROW_CHARACTERS

RELEASE = "0e743ff"


def timed(side: str, tree: Path, model: str, file: Path) -> tuple[float, int, int]:
    """Returns the seconds, the tokens, and the peak memory of all processes, with shared pages counted once."""
    cache, log, peak = file.with_name("cache"), file.with_name("log"), 0
    command = [sys.executable, "-P", str(ROOT / "benchmarks/peers/tokenise.py"), side, model, str(file), str(cache)]
    with log.open("w") as output:
        process = psutil.Popen(command, env=os.environ | {"PYTHONPATH": str(tree)}, stdout=output, stderr=output)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.5)
    if process.returncode:
        raise SystemExit(log.read_text()[-3000:])
    shutil.rmtree(cache)
    seconds, tokens = log.read_text().split()[-2:]
    return float(seconds), int(tokens), peak


def data(folder: Path, rounds: int) -> None:
    model, release = real_or_random(SMOL, folder), folder / "release"
    subprocess.run(
        ["git", "-C", ROOT, "archive", "--prefix=release/", "-o", folder / "release.tar", RELEASE], check=True
    )
    shutil.unpack_archive(folder / "release.tar", folder)
    novel = shared_file("data/en_pride_and_prejudice.txt").read_text(encoding="utf-8-sig")
    words, generator = novel.split(), random.Random(0)

    def chat() -> str:
        start = generator.randrange(len(words) - 60)
        texts = {"user": words[start : start + 20], "assistant": words[start + 20 : start + 60]}
        return (
            json.dumps({"messages": [{"role": role, "content": " ".join(text)} for role, text in texts.items()]}) + "\n"
        )

    def text(size: int) -> str:
        return (novel * (size // len(novel) + 1))[:size]

    for title, file, content, size in (
        ("100 MB of text", folder / "text.txt", text, 10**8),
        ("200,000 chats", folder / "chats.jsonl", lambda count: "".join(chat() for _ in range(count)), 200_000),
    ):
        file.write_text(content(size // 10))
        small_peak = timed("recipes", ROOT, model, file)[2]
        file.write_text(content(size))
        before = timed("recipes", release, model, file)
        runs = [[timed(side, ROOT, model, file) for side in ("recipes", "datasets")] for _ in range(rounds)]
        (seconds, tokens, peak), peer = (statistics.median_high(side) for side in zip(*runs, strict=True))
        print("  runs, ours and datasets.map:", "; ".join(f"{ours[0]:.1f}, {other[0]:.1f}" for ours, other in runs))
        if tokens != before[1]:
            raise SystemExit("The first release gave other tokens.")
        print(
            f"  {title}, {tokens:,} tokens: ours {seconds:.1f} s, {RELEASE} {before[0]:.1f}, datasets.map {peer[0]:.1f}"
        )
        print(f"    speed against {RELEASE}: {verdict(before[0] / seconds, 1.7, at_least=True)}")
        print(f"    speed against datasets.map: {verdict(peer[0] / seconds, 1, at_least=True)}")
        print(f"    memory, {peak / GB:.2f} GB, against a tenth of the data: {verdict(peak / small_peak, 1.25)}")
    large = text(MAX_ROW_CHARACTERS - 2**20).encode("ascii", "replace").decode()  # the rest is for JSON's escapes
    for kind, row in (("text", {"text": large}), ("chat", {"prompt": "Go on.", "response": large})):
        (folder / "row.jsonl").write_text(json.dumps(row))
        peak = timed("recipes", ROOT, model, folder / "row.jsonl")[2]
        print(f"  GB for one {kind} near the size limit: {verdict(peak / GB, 1.5)}")
