"""Stop requests and failures, between the ranks and the launcher.

launch/common.sh names a folder in RECIPES_SIGNALS. It writes `stop` there; a rank writes `pid-N` when it starts,
`training` once a stop is worth waiting for, and `error` with a user's mistake.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import FrameType
from typing import NoReturn

import psutil

from common.console import speaks
from common.files import write_file

_received: list[int] = []


def _mailbox() -> Path | None:
    """Returns the launcher's folder; None without a launcher, and on the nodes that DeepSpeed reaches over ssh."""
    folder = os.environ.get("RECIPES_SIGNALS")
    return Path(folder) if folder and os.path.isdir(folder) else None


def follow_launcher() -> None:
    """Ends this rank when its launcher is killed, so that no orphan keeps the run folder locked."""
    if mailbox := _mailbox():
        (mailbox / f"pid-{os.getpid()}").touch()
        follow(int(os.environ["RECIPES_LAUNCHER"]))


def follow(pid: int) -> None:
    """Ends this process as soon as the process `pid` ends."""

    def watch() -> None:
        try:
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def listen() -> None:
    """Makes a signal ask for a save at the end of the step. A second Ctrl-C ends the run at once."""

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        _received.append(number)

    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, note)
    if mailbox := _mailbox():
        (mailbox / "training").touch()


def requested() -> bool:
    """Whether a signal or the launcher has asked this rank to stop."""
    mailbox = _mailbox()
    return bool(_received) or (mailbox is not None and (mailbox / "stop").exists())


def fail(message: str) -> NoReturn:
    """Ends the run with status 2 and this message."""
    sys.stdout.flush()
    if mailbox := _mailbox():
        try:
            write_file(mailbox / "error", f"error: {message}\n".encode(), durable=False)
            # The launcher prints it and ends all ranks. Exiting here would add the engine's traceback.
            time.sleep(10)
        except OSError:
            pass  # a full disk: print it below
    elif not speaks():
        time.sleep(2)  # rank 0 most likely has the same to say, and its exit ends this rank
    print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(2)
