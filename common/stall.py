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


class Watchdog:
    """Ends this rank when it has seen no sign of work for the allowed time."""

    def __init__(self, run_folder: Path) -> None:
        """Starts the thread, with the limit for loading."""
        self.folder = run_folder / ".partial-stall"
        self.limit: float | None = SETUP_SECONDS
        self.beats = 0
        self._ended = threading.Event()
        cleanup.at_end(self._ended.set)
        threading.Thread(target=self._watch, args=(ranks.rank(), ranks.world_size()), daemon=True).start()

    def allow(self, seconds: float | None) -> None:
        """Restarts the count with this limit; None is no limit."""
        self.limit = seconds
        self.beat()

    def beat(self, *_: object) -> None:
        """Notes a sign of work. Any progress bar that advances is one too."""
        self.beats += 1

    def _watch(self, rank: int, world_size: int) -> None:
        last_pulse = None
        quiet_seconds = 0.0
        while True:
            limit = self.limit
            pulse = f"{limit:.0f} {self.beats + Progress.advances}" if limit else ""
            if pulse != last_pulse:
                stop.tell_launcher("pulse", pulse)
                last_pulse = pulse
                quiet_seconds = 0.0
            is_called = quiet_seconds > 2 and os.path.isdir(self.folder)  # by a rank that has reached its limit
            if limit and (quiet_seconds >= limit or is_called):
                break
            before = time.monotonic()
            if self._ended.wait(0.5):
                return
            quiet_seconds += min(time.monotonic() - before, 5)  # the time of a suspended job does not count

        stop.tell_launcher(f"answered-{os.getpid()}")
        message, first = _verdict(_reports(self.folder, rank, world_size), world_size, limit)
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


def _verdict(reports: dict[int, Any], world_size: int, limit: float) -> tuple[str, int]:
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
        f"error: The run stalled: no step finished for {limit / 60:.3g} minutes. {cause} The same command "
        f"resumes from the last checkpoint; if this was only slow, raise --stall_minutes.{stacks}"
    ), min(reports)
