"""Ends a run in which no step finishes, and names the rank that the others wait for.

A thread of each rank counts the seconds since the last sign of work. The first to reach the limit makes a folder in the
run folder. Every rank that still can writes its stack there, and how many collectives it has begun.
"""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from common import cleanup, ranks, stop, workarounds
from common.console import Progress
from common.files import write_file

MINUTES = 30
STEPS = 3  # the limit is never below this many of the run's longest step
SETUP_SECONDS = 2 * 3600  # loading, and by default the first step, whose length nobody knows
SECONDS_TO_ANSWER = 8

_limit: float | None = None
_quiet = _beats = 0.0


def allow(seconds: float | None) -> None:
    """Starts the count anew, with this limit; None is no limit."""
    global _limit
    _limit = seconds
    beat()


def beat() -> None:
    """Notes a sign of work."""
    global _quiet, _beats
    _quiet, _beats = 0, _beats + 1


def watch(run_folder: Path) -> None:
    """Starts this rank's watch, with the limit for loading."""
    allow(SETUP_SECONDS)
    ended = threading.Event()
    cleanup.at_end(ended.set)
    Progress.listeners.append(beat)
    cleanup.at_end(Progress.listeners.remove, beat)
    arguments = run_folder / ".partial-stall", ranks.rank(), ranks.world_size(), ended
    threading.Thread(target=_watch, args=arguments, daemon=True).start()


def _watch(folder: Path, rank: int, world_size: int, ended: threading.Event) -> None:
    global _quiet
    told = None
    is_called = False
    while _limit is None or (_quiet < _limit and not is_called):
        pulse = f"{_limit:.0f} {_beats}" if _limit else ""
        if pulse != told:
            stop.tell_launcher("pulse", pulse)
            told = pulse
        before = time.monotonic()
        if ended.wait(0.5):
            return
        _quiet += min(time.monotonic() - before, 5)  # the time of a suspended job does not count
        is_called = _quiet > 2 and os.path.isdir(folder)
    stop.tell_launcher(f"answered-{os.getpid()}")
    message, first = _verdict(_reports(folder, rank, world_size), world_size)
    if stop.tell_launcher("stalled", message):
        time.sleep(15)
    elif rank == first:
        print(message, file=sys.stderr, flush=True)
    else:
        time.sleep(2)
    os._exit(1)


def _reports(folder: Path, rank: int, world_size: int) -> dict[int, Any]:
    """Writes this rank's report, and returns those of the ranks that answer."""
    stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0])
    reports = {rank: {"collectives": workarounds.collectives_begun(), "stack": "".join(stack[-25:])}}
    deadline = time.monotonic() + SECONDS_TO_ANSWER
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
        write_file(folder / f"{rank}.json", json.dumps(reports[rank]).encode(), durable=False)
        while len(reports) < world_size and time.monotonic() < deadline:
            time.sleep(0.2)
            reports |= {int(path.stem): json.loads(path.read_bytes()) for path in folder.glob("[0-9]*.json")}
    return reports


def _verdict(reports: dict[int, Any], world_size: int) -> tuple[str, int]:
    """Returns the message, and the rank that is to print it."""
    fewest = min(report["collectives"] for report in reports.values())
    behind = sorted(rank for rank, report in reports.items() if report["collectives"] == fewest)
    if silent := sorted(set(range(world_size)) - set(reports)):
        cause, behind = f"No answer comes from rank {', rank '.join(map(str, silent))}.", []
    elif len(behind) < world_size or world_size == 1:
        cause = f"It waits for rank {', rank '.join(map(str, behind))}."
    else:
        cause, behind = "All ranks have come equally far, so check the network and the file system.", behind[:1]
    stacks = "".join(f"\nThe stack of rank {rank}:\n{reports[rank]['stack'].rstrip()}" for rank in behind[:4])
    return (
        f"error: The run stalled: no step finished for {(_limit or 0) / 60:.3g} minutes. {cause} The same command goes "
        f"on from the last checkpoint; if this was only slow, raise --stall_minutes.{stacks}"
    ), min(reports)
