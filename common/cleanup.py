"""Undoes what a run has changed in its process, such as signal handlers and locks, when its `main` ends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_scopes: list[ExitStack] = []
_process_ends = False


def leave_to_exit() -> None:
    """Says that the process ends with the run. Then nothing is undone: a late signal must not kill it, and a failed
    rank must not wait for the others."""
    global _process_ends
    _process_ends = True


@contextmanager
def scope() -> Iterator[None]:
    with ExitStack() as stack:
        _scopes.append(stack)
        stack.callback(_scopes.pop)
        yield


def at_end(undo: Callable[..., object], *arguments: object) -> None:
    """Has `undo` called when the current `scope` ends, if there is one."""
    if _scopes and not _process_ends:
        _scopes[-1].callback(undo, *arguments)


def at_error(handle: Callable[[Exception], None]) -> None:
    """Has `handle` called with any error that ends the current `scope`. It may raise another in its place."""

    def on_exit(kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            handle(error)

    if _scopes:
        _scopes[-1].push(on_exit)
