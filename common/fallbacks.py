"""The slower ways that a run has had to take. Each is said once, whichever rank took it, and kept in the run folder."""

from pathlib import Path

from common import cleanup
from common.console import say
from common.files import read_json, write_json

taken: list[str] = []  # by this rank


def note(message: str) -> None:
    """Notes a fallback. Rank 0 says its own at once, and those of other ranks at the end of the step."""
    if message not in taken:
        cleanup.at_end(taken.clear)
        taken.append(message)
        say(message)


def record(by_rank: list[list[str]], run_folder: Path) -> None:
    """Says what only other ranks have noted, and adds all to fallbacks.json. Call it on rank 0."""
    path = run_folder / "fallbacks.json"
    stored = read_json(path) if path.exists() else {}
    for rank, message in ((rank, message) for rank, messages in enumerate(by_rank) for message in messages):
        if message not in stored and message not in by_rank[0]:
            say(f"On rank {rank}: {message}")
        stored[message] = sorted({*stored.get(message, ()), rank})
    write_json(path, stored)
