"""What the user sees: one rank speaks, and progress is a bar on a terminal and plain lines in a log."""

import contextlib
import io
import os
import sys
import time
from typing import Any, ClassVar, TextIO

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 10


class _Forgiving:
    """An output stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self.stream.flush()


def outlive_the_output() -> None:
    """Lets the run continue, and save, when its terminal or the reader of its pipe is gone."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name) or open(os.devnull, "w")
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a row's accents must not end a run in an ASCII locale
            setattr(sys, name, _Forgiving(stream))


def speaks() -> bool:
    """Whether this process is the one that prints."""
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))) <= 0


def say(message: str) -> None:
    """Prints a line from rank 0, above any progress bar."""
    if speaks():
        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()


def warn(message: str) -> None:
    say(f"warning: {message}")


def quiet() -> contextlib.AbstractContextManager[Any]:
    """Drops what is said inside it."""
    return contextlib.redirect_stdout(io.StringIO())


def gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


class Progress:
    """Shows the work done so far, with the time left when the total is known. Short jobs stay silent."""

    advances: ClassVar[int] = 0  # of all bars: the watchdog takes a change for a sign of work

    def __init__(self, title: str, total: int | None, unit: str, done: int = 0) -> None:
        self.title, self.total, self.unit = title, total, unit
        self.done = self.done_at_start = done
        self.started = self.last_line = time.monotonic()
        self.on_terminal = sys.stdout.isatty()
        self.bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            unit=f" {unit}",
            file=sys.stdout,
            dynamic_ncols=True,
            delay=1,
            leave=False,
            disable=not (self.on_terminal and speaks()),
        )

    def advance(self, amount: int = 1, note: str = "", always: bool = False) -> None:
        Progress.advances += 1
        self.done += amount
        self.bar.set_postfix_str(note, refresh=False)
        self.bar.update(amount)
        now = time.monotonic()
        if self.on_terminal or not (always or now - self.last_line >= SECONDS_BETWEEN_LINES):
            return
        self.last_line = now
        parts = [f"{self.title}: {self.done:,}" + (f"/{self.total:,}" if self.total else "") + f" {self.unit}", note]
        if self.total and self.done > self.done_at_start:
            left = (now - self.started) * (self.total - self.done) / (self.done - self.done_at_start)
            parts.append(f"{tqdm.format_interval(left)} left")
        say(", ".join(filter(None, parts)))

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self.bar.close()
