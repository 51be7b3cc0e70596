"""Stop requests and failures, between the ranks and the launcher.

launch/common.sh names a folder in RECIPES_SIGNALS. It writes `stop` there; a rank writes `pid-N` when it starts,
`training` once a stop is worth waiting for, and `error` with a user's mistake. stall.py writes the other files.
"""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import FrameType
from typing import NoReturn

import psutil

from common import cleanup
from common.console import speaks
from common.files import write_file

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_received: list[int] = []


def _mailbox() -> Path | None:
    """Returns the launcher's folder, if there is a launcher."""
    folder = os.environ.get("RECIPES_SIGNALS")
    return Path(folder) if folder and os.path.isdir(folder) else None


def tell_launcher(name: str, text: str = "") -> bool:
    """Writes a file in the launcher's folder. Returns whether that could be done."""
    with contextlib.suppress(OSError):  # a full disk
        if mailbox := _mailbox():
            write_file(mailbox / name, f"{text}\n".encode(errors="backslashreplace"), durable=False)
            return True
    return False


def follow_launcher() -> None:
    """Ends this rank when its launcher is killed, so that no orphan keeps the run folder locked."""
    if _mailbox():
        tell_launcher(f"pid-{os.getpid()}", os.environ.get("RANK", "0"))
        faulthandler.register(signal.SIGUSR2, 2)  # the launcher asks a stalled rank for its stack
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)  # they were blocked for the engine's launcher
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

    cleanup.at_end(_received.clear)
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                cleanup.at_end(signal.signal, number, signal.signal(number, note))
    tell_launcher("training")


def requested() -> bool:
    """Whether a signal or the launcher has asked this rank to stop."""
    mailbox = _mailbox()
    return bool(_received) or (mailbox is not None and (mailbox / "stop").exists())


def fail(message: str) -> NoReturn:
    """Ends the run with status 2 and this message."""
    sys.stdout.flush()
    if tell_launcher("error", f"error: {message}"):
        time.sleep(10)  # it prints that and ends all ranks; exiting here would add the engine's traceback
    elif not speaks():
        time.sleep(2)  # rank 0 most likely has the same to say, and its exit ends this rank
    print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(2)
