"""The slower paths that this process has had to take. Kernels run on autograd's threads, far from any run, so this one
list is the module's."""

from common import cleanup
from common.console import say

taken: list[str] = []


def note(message: str) -> None:
    """Notes a fallback once. Rank 0 prints its own at once, and the run prints those of other ranks."""
    if message not in taken:
        cleanup.at_end(taken.clear)
        taken.append(message)
        say(message)
