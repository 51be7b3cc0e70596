"""Signals of every kind at seeded random moments. Only `make soak` runs it."""

import contextlib
import os
import random
import signal
import time

import pytest

from tests.harness import Job, run
from tests.resumable import RECIPES, assert_identical, starter


@pytest.mark.soak
@pytest.mark.parametrize("name", RECIPES)
def test_random_kills_change_nothing(name, model_of, pairs, tmp_path):
    start, generator = starter(name, model_of, pairs), random.Random(name)
    unbroken = start(run, tmp_path / "unbroken")
    started = time.monotonic()
    start(run, tmp_path / "timed", cache_dir=tmp_path / "timed-cache")  # no first-use compiling in this one
    duration, kills, attempt = time.monotonic() - started, 0, 0
    while kills < int(os.environ.get("SOAK_KILLS", "20")):
        attempt += 1
        folder, cache = tmp_path / f"run-{attempt}", tmp_path / f"cache-{attempt}"
        for _ in range(3):  # later kills hit runs that have resumed
            job = start(Job, folder, cache_dir=cache)
            time.sleep(generator.uniform(0, duration))
            if not job.running():
                job.wait()
                duration *= 0.9
                break
            number = generator.choice(
                [signal.SIGKILL] * 2 + [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP]
            )
            for process in generator.choice([job.processes, job.processes[-1:]]):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, number)
            deadline = time.monotonic() + 120
            while job.running() and not any(process.exitcode for process in job.processes):
                assert time.monotonic() < deadline, job.output
                time.sleep(0.05)
            job.kill()  # the others, as a launcher would
            kills += 1
        assert_identical(start(run, folder, cache_dir=cache), unbroken)
