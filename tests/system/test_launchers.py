"""The real launchers and make targets. Every process here imports the libraries anew, so these tests are few."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.harness import ROOT, Result, as_arguments, free_port, listening_addresses, run
from tests.reference import assert_same_run


def restore_signals():
    """A suite that was started in the background or by nohup ignores these, and a shell cannot undo that."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Shell:
    def __init__(self, log, *command, **environment):
        self.log = log
        with log.open("w") as file:
            environment = {key: str(value) for key, value in (os.environ | environment).items() if value is not None}
            self.process = subprocess.Popen(
                map(str, command), cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True,
                preexec_fn=restore_signals,
            )  # fmt: skip

    def wait(self, expect=0, seconds=400):
        try:
            assert self.process.wait(seconds) == expect, self.log.read_text()
        finally:
            self.process.kill()
        return self.log.read_text()

    def wait_for(self, path):
        deadline = time.monotonic() + 300
        while not path.exists():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)

    def ranks(self):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "RANK" in child.environ():
                    found.append(child)
        return found


@pytest.fixture
def flags(model_of, pairs):
    return {"model": model_of("deepseek_v3"), **pairs, "max_steps": 2, "learning_rate": 3e-3, "lora_r": 4}


def test_make_trains_on_eight_ranks(flags, tmp_path):
    folder = tmp_path / "it's $a run"
    command = ["make", "qlora-moe", "NODES=1", "GPUS=8", f"OUT={folder}", f"ARGS={shlex.join(as_arguments(flags))}"]
    output = Shell(tmp_path / "log", *command).wait()
    assert_same_run(Result(0, output, folder), run("qlora_moe", output_dir=tmp_path / "alone", **flags))
    assert output.count("Done:") == 1 and "Warning" not in output and "\r" not in output
    assert output.splitlines()[-1].startswith("Next: make chat RUN=")


@pytest.mark.parametrize("launcher", ["accelerate", "deepspeed"])
def test_two_launchers_act_as_two_nodes(launcher, flags, tmp_path):
    command = [
        "bash",
        f"launch/{launcher}.sh",
        "recipes/qlora_moe.py",
        *as_arguments(flags),
        "--output_dir",
        tmp_path / "run",
    ]
    place = {"NODES": 2, "GPUS": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    first, second = [
        shell.wait() for shell in [Shell(tmp_path / f"log{rank}", *command, NODE_RANK=rank, **place) for rank in (0, 1)]
    ]
    assert_same_run(Result(0, first, tmp_path / "run"), run("qlora_moe", output_dir=tmp_path / "alone", **flags))
    assert second == ""


def test_make_plans_for_gpus_that_the_machine_lacks(flags, tmp_path):
    command = [
        "make",
        "qlora-moe",
        "GPUS=8",
        f"OUT={tmp_path}/run",
        f"ARGS=--dry_run {shlex.join(as_arguments(flags))}",
    ]
    result = Result(0, Shell(tmp_path / "log", *command, DEVICE=None).wait(), tmp_path / "run")
    assert (result.plan["ranks"], result.plan["gpu"]) == (8, "H100")


def test_fabric_starts_its_own_ranks(model_of, pairs, tmp_path):
    flags = {"model": model_of(), **pairs, "max_steps": 2, "warmup_steps": 0, "learning_rate": 3e-3, "lora_dropout": 0}
    command = [
        sys.executable,
        "recipes/lit_lora_pretrain.py",
        "--devices",
        2,
        "--out_dir",
        tmp_path / "run",
        *as_arguments(flags),
    ]
    result = Result(0, Shell(tmp_path / "log", *command).wait(), tmp_path / "run")
    assert result.plan["ranks"] == 2 and result.output.count("Done:") == 1
    assert_same_run(result, run("lit_lora_pretrain", output_dir=tmp_path / "alone", **flags))


@pytest.mark.parametrize(
    ("command", "environment", "words"),
    [
        ("torchrun.sh recipes/qlora_moe.py", {"GPUS": 64, "DEVICE": None}, "add DEVICE=cpu"),
        ("torchrun.sh recipes/nothing.py", {}, "No recipe at"),
        ("torchrun.sh recipes/qlora_moe.py", {"NODES": 2}, "needs MASTER_ADDR"),
        ("deepspeed.sh recipes/qlora_moe.py", {"HOSTFILE": "README.md"}, "README.md, line 3: cannot read"),
        ("accelerate.sh recipes/qlora_moe.py --bogus 1", {"GPUS": 2}, "Unknown flag --bogus"),
        ("deepspeed.sh recipes/eagle_draft.py --model /no/model --data x", {"GPUS": 2}, "No model folder at /no/model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gives_status_2_and_one_line(command, environment, words, tmp_path):
    (line,) = Shell(tmp_path / "log", "bash", *f"launch/{command}".split(), **environment).wait(2).splitlines()
    assert words in line


def endless(tmp_path, *launcher, recipe, model, pairs, **environment):
    arguments = as_arguments(
        {"model": model, **pairs, "max_steps": 10**6, "output_dir": tmp_path / "run", "save_steps": 3}
    )
    shell = Shell(tmp_path / "log", "bash", *launcher, f"recipes/{recipe}.py", *arguments, **{"GPUS": 2} | environment)
    shell.wait_for(tmp_path / "run" / "checkpoint-3")
    assert listening_addresses(shell.process.pid) <= {"127.0.0.1"}
    return shell


def assert_saved_at_its_last_step(output, folder):
    step = Result(0, output, folder).metrics[-1]["step"]
    assert f"Stopped and saved after step {step}." in output and (folder / f"checkpoint-{step}").exists()
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("launcher", "number"), [("torchrun", signal.SIGTERM), ("deepspeed", signal.SIGUSR1)], ids=["TERM", "USR1"]
)
def test_a_signal_to_every_process_saves(launcher, number, model_of, pairs, tmp_path):
    shell = endless(tmp_path, f"launch/{launcher}.sh", recipe="qlora_moe", model=model_of(), pairs=pairs)
    for process in [psutil.Process(shell.process.pid), *psutil.Process(shell.process.pid).children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    assert_saved_at_its_last_step(shell.wait(), tmp_path / "run")


@pytest.mark.parametrize(
    "command",
    [
        "bash launch/accelerate.sh recipes/qlora_moe.py",
        "bash launch/torchrun.sh recipes/zero_lora.py",
        "bash launch/deepspeed.sh recipes/zero_lora.py",
        f"{sys.executable} recipes/lit_lora_pretrain.py --devices 2",
    ],
    ids=["accelerate", "torchrun", "deepspeed", "fabric"],
)
def test_two_ranks_of_one_node_listen_only_on_loopback(command, model_of, pairs, tmp_path):
    flags = {"model": model_of(), **pairs, "max_steps": 10**6, "output_dir": tmp_path / "run", "save_steps": 1}
    shell = Shell(tmp_path / "log", *command.split(), *as_arguments(flags), GPUS=2, MASTER_ADDR=socket.gethostname())
    shell.wait_for(tmp_path / "run" / "checkpoint-1")
    addresses = listening_addresses(shell.process.pid)
    shell.process.terminate()
    shell.wait()
    assert addresses == {"127.0.0.1"}


@pytest.mark.parametrize("ending", ["Ctrl-C", "closing"])
def test_a_terminal_with_make_and_tee_saves(ending, model_of, pairs, tmp_path):
    text = 'Pay $USD, $50, `id` and $(id) "now"'
    flags = {"model": model_of(), **pairs, "max_steps": 10**6, "save_steps": 10**5, "system_prompt": text}
    command = f'make qlora-moe OUT="$0" ARGS="$1" 2>&1 | tee {tmp_path}/log'
    terminal, device = os.openpty()
    arguments = ["setsid", "--ctty", "bash", "-c", command, tmp_path / "run", shlex.join(as_arguments(flags))]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    shell = subprocess.Popen(arguments, cwd=ROOT, **streams, preexec_fn=restore_signals)
    os.close(device)
    seen = b""
    while b"training:" not in seen:
        seen += os.read(terminal, 4096)
    processes = psutil.Process(shell.pid).children(recursive=True)
    os.write(terminal, b"\x03") if ending == "Ctrl-C" else os.close(terminal)
    shell.wait(100)
    assert_all_end(processes)
    last = Result(0, "", tmp_path / "run").metrics[-1]["step"]
    assert (tmp_path / "run" / f"checkpoint-{last}").exists()
    assert json.loads((tmp_path / "run" / "run.json").read_text())["settings"]["system_prompt"] == text


def assert_all_end(processes, seconds=60):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while alive := list(filter(is_alive, processes)):
        assert time.monotonic() < deadline, alive
        time.sleep(0.1)


@pytest.mark.parametrize("redirection", [">&-", "| head -1"])
def test_a_closed_output_does_not_end_the_run(redirection, flags, tmp_path):
    command = f'set -o pipefail; bash launch/torchrun.sh recipes/qlora_moe.py "$@" {redirection}'
    output = Shell(
        tmp_path / "log", "bash", "-c", command, "_", *as_arguments(flags), "--output_dir", tmp_path / "run"
    ).wait()
    assert "Traceback" not in output and (tmp_path / "run" / "completed").exists()


@pytest.mark.parametrize("count", [1, 2])
def test_a_frozen_rank_ends_the_run(count, model_of, pairs, tmp_path):
    shell = endless(
        tmp_path,
        "launch/torchrun.sh",
        recipe="qlora_moe",
        model=model_of(),
        pairs=pairs | {"stall_minutes": 0.1},
        GPUS=count,
    )
    processes = psutil.Process(shell.process.pid).children(recursive=True)

    def is_last_rank(process):
        with contextlib.suppress(psutil.NoSuchProcess):  # the launcher's helpers are short-lived
            is_rank = "recipes/qlora_moe.py" in process.cmdline()[:3]
            return is_rank and process.environ().get("RANK", "0") == str(count - 1)

    (victim,) = filter(is_last_rank, processes)
    victim.suspend()
    shell.process.terminate()  # a stop request does not buy GRACE_SECONDS
    output = shell.wait(1, seconds=66)
    assert f"rank {count - 1} (process {victim.pid}) does not answer" in output and 'qlora_moe.py", line' in output
    assert_all_end(processes, 5)


@pytest.mark.parametrize(
    ("launcher", "recipe", "number"),
    [("torchrun", "lit_lora_pretrain", signal.SIGINT), ("deepspeed", "coder_sft", signal.SIGTERM)],
)
def test_a_signal_to_the_launcher_saves(launcher, recipe, number, model_of, pairs, tmp_path):
    shell = endless(tmp_path, f"launch/{launcher}.sh", recipe=recipe, model=model_of(), pairs=pairs)
    os.killpg(shell.process.pid, number)  # to the whole group, as a terminal does
    assert_saved_at_its_last_step(shell.wait(), tmp_path / "run")


LATE_COLLECTIVE = """
import atexit, sys, time, torch
from common import entry
from common import flags
from common import ranks

def leave_a_thread_waiting_for_the_gil():
    sys.setswitchinterval(1000)
    for _ in range(4):
        group.allreduce([torch.ones(10**7)])
    until = time.monotonic() + 1
    while time.monotonic() < until:
        pass

def main(config):
    global group
    ranks.connect(even_alone=True)
    group = torch.distributed.group.WORLD
    atexit.register(leave_a_thread_waiting_for_the_gil)

atexit._clear()  # the libraries' handlers may free the GIL in passing
entry.start(main, flags.RecipeFlags)
"""


def test_a_collective_that_ends_late_does_not_abort_the_exit(tmp_path):
    assert "terminate called" not in Shell(tmp_path / "log", sys.executable, "-c", LATE_COLLECTIVE).wait()


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_no_rank_outlives_a_death(victim, model_of, pairs, tmp_path):
    shell = endless(tmp_path, "launch/torchrun.sh", recipe="zero_lora", model=model_of(), pairs=pairs)
    ranks = shell.ranks()
    assert len(ranks) == 2
    (ranks[1] if victim == "rank" else shell.process).kill()
    shell.wait(1 if victim == "rank" else -signal.SIGKILL, seconds=60)
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in psutil.wait_procs(ranks, 10)[1])


def test_slurm_saves_and_requeues(model_of, pairs, tmp_path):
    """Two small scripts stand in for Slurm's commands; the launchers and ranks are real."""
    scripts = {
        "srun": 'shift; SLURM_NODEID=0 exec "$@"',
        "scontrol": f'[ "$1" = show ] && echo 127.0.0.1 || echo "$@" > {tmp_path}/asked',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {
        "SLURM_JOB_ID": 77,
        "SLURM_SUBMIT_DIR": ROOT,
        "SLURM_JOB_NUM_NODES": 1,
        "SLURM_JOB_NODELIST": "here",
        "GPUS": 1,
    }
    shell = endless(
        tmp_path,
        "launch/slurm.sh",
        recipe="qlora_moe",
        model=model_of(),
        pairs=pairs,
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        **slurm,
    )
    shell.process.send_signal(signal.SIGUSR1)
    assert_saved_at_its_last_step(shell.wait(), tmp_path / "run")
    assert (tmp_path / "asked").read_text() == "requeue 77\n"
