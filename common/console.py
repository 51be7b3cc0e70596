"""What the user sees: one rank speaks, and progress is a bar on a terminal and plain lines in a log."""

import os
import sys
import time

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 10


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


def gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


class Progress:
    """Shows the work done so far, with the time left when the total is known. Short jobs stay silent."""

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
