"""Runs recipes as real processes with real engines. They fork from a server that has the libraries imported already,
which saves most of a tiny run's time; system/test_launchers.py covers the launchers themselves."""

import contextlib
import json
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.preload"])


def _rank(path, arguments, environment, log, cwd, before):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv, status = [path, *arguments], 0
    try:
        exec(before, {})
        runpy.run_path(path, run_name="__main__")
    except SystemExit as stopped:
        status = stopped.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()
    os._exit(status)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening_addresses(*pids):
    """Of these processes and all their children."""
    addresses = set()
    for parent in map(psutil.Process, pids):
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                addresses |= {own.laddr.ip for own in process.net_connections() if own.status == "LISTEN"}
    return addresses


def as_arguments(flags):
    return [word for name, value in flags.items() if value is not None for word in (f"--{name}", str(value))]


@dataclass
class Result:
    status: int
    output: str
    folder: Path

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def series(self, key):
        return [line[key] for line in self.metrics if key in line]

    @property
    def plan(self):
        return json.loads((self.folder / "plan.json").read_text())

    @property
    def final(self):
        return self.folder / "final"


class Job:
    """`before` is Python that each rank runs first."""

    def __init__(self, recipe, *words, ranks=1, env=None, before="", cwd=ROOT, **flags):
        path = str(recipe if isinstance(recipe, Path) else ROOT / "recipes" / f"{recipe}.py")
        self.folder = Path(flags.get("output_dir") or cwd)
        self.log = tempfile.NamedTemporaryFile("r")
        port = free_port()
        self.processes = []
        for rank in range(ranks):
            environment = {**os.environ, **(env or {})}
            if ranks > 1:
                place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
                place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
                environment |= {name: str(value) for name, value in place.items()}
            arguments = [*map(str, words), *as_arguments(flags)]
            self.processes.append(
                FORKS.Process(target=_rank, args=(path, arguments, environment, self.log.name, str(cwd), before))
            )
            self.processes[-1].start()

    @property
    def output(self):
        return Path(self.log.name).read_text()

    def running(self):
        return any(process.is_alive() for process in self.processes)

    def wait_for(self, condition, seconds=200):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.running() or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.005)

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def wait(self, expect=0, seconds=400):
        deadline = time.monotonic() + seconds
        while self.running() and time.monotonic() < deadline:
            if any(process.exitcode for process in self.processes):
                deadline = min(deadline, time.monotonic() + 10)
            time.sleep(0.02)
        statuses = [process.exitcode for process in self.processes]
        self.kill()
        until_first_error = "Traceback".join(self.output.split("Traceback")[:2])
        assert statuses == [expect] * len(statuses), f"exit statuses {statuses}:\n{until_first_error}"
        assert expect != 2 or "Traceback" not in self.output, self.output
        return Result(expect, self.output, self.folder)


def run(recipe, *words, expect=0, **flags):
    return Job(recipe, *words, **flags).wait(expect)


def refused(recipe, *words, **flags):
    """The message of a run that must exit 2 without a traceback."""
    return run(recipe, *words, expect=2, **flags).output


def command(*words, expect=0, **flags):
    """The output of `llm-recipes WORDS`."""
    return run(ROOT / "llm_recipes" / "__main__.py", *words, expect=expect, **flags).output
