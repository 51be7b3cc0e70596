"""`make test-cluster`: two hosts as network namespaces, a real sshd and a real Slurm. It needs root.

As on Debian, each host's own name resolves to loopback. No host has a route out of this machine.
"""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.harness import ROOT, Result, as_arguments, run
from tests.reference import assert_same_run, assert_same_weights
from tests.system.test_launchers import Shell, assert_all_end

pytestmark = pytest.mark.cluster
HOSTS = {f"recipes{os.getpid()}-{index}": f"10.77.0.{index + 1}" for index in range(2)}
FIRST, SECOND = HOSTS
STEPS = 6
# A recipe that waits in step 3 while the file `hold` exists, so that a test can act in the middle of the run.
HELD = """
import os, time
from common.run import TrainingRun
from recipes import {recipe} as recipe

def start_step(run, step, start_step=TrainingRun.start_step):
    start_step(run, step)
    if step == 3:
        (run.folder.parent / f"held-{{os.environ.get('RANK', 0)}}").write_text(os.environ.get("HF_TOKEN", ""))
        while (run.folder.parent / "hold").exists():
            time.sleep(0.1)

TrainingRun.start_step = start_step
recipe.cli()
"""


def sh(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def processes_of(host):
    pids = set(map(int, sh("ip", "netns", "pids", host).split()))
    return [process for process in psutil.process_iter() if process.pid in pids]


def require(*programs):
    assert os.geteuid() == 0 and all(map(shutil.which, programs)), f"needs root and {programs}; see CONTRIBUTING.md"


@pytest.fixture
def on(tmp_path):
    """Builds the hosts. `on(host)` begins a command that runs on one."""
    require("ip", "unshare")
    try:
        for host in HOSTS:
            sh("ip", "netns", "add", host)
            known = [f"{'127.0.1.1' if name == host else address} {name}\n" for name, address in HOSTS.items()]
            (tmp_path / f"{host}.hosts").write_text("".join(["127.0.0.1 localhost\n", *known]))
        sh("ip", "-n", FIRST, "link", "add", "lan", "type", "veth", "peer", "name", "lan", "netns", SECOND)
        for host, address in HOSTS.items():
            for words in (f"address add {address}/24 dev lan", "link set lan up", "link set lo up"):
                sh("ip", "-n", host, *words.split())
        enter = f'hostname "$0" && mount --bind "{tmp_path}/$0.hosts" /etc/hosts && exec "$@"'
        yield lambda host: ["ip", "netns", "exec", host, "unshare", "--uts", "sh", "-c", enter, host]
    finally:
        for host in HOSTS:
            subprocess.run(f"ip netns pids {host} | xargs -r kill -KILL; ip netns delete {host}", shell=True)


class Training:
    def __init__(self, recipe, model, pairs, folder):
        self.recipe, self.folder, self.run = recipe, folder, folder / "run"
        self.flags = {"model": model, **pairs, "max_steps": STEPS, "learning_rate": 3e-3, "lora_dropout": 0}
        self.flags |= {"warmup_steps": 0} if "lit" in recipe else {}
        (folder / "held.py").write_text(HELD.format(recipe=recipe))
        more = {"output_dir": self.run, "save_steps": 2, "cache_dir": folder / "cache", "stall_minutes": 0.3}
        self.arguments = [folder / "held.py", *as_arguments(self.flags | more)]

    def hold(self, count=2):
        """Returns a function that waits until all ranks are inside step 3."""
        for path in self.folder.glob("held-*"):
            path.unlink()
        (self.folder / "hold").touch()
        return lambda: until(lambda: len(list(self.folder.glob("held-*"))) == count)

    def release(self):
        (self.folder / "hold").unlink()

    def assert_ends_as_one_process(self):
        result, expected = Result(0, "", self.run), run(self.recipe, output_dir=self.folder / "alone", **self.flags)
        assert_same_run(result, expected)
        assert_same_weights(result, expected)


@pytest.mark.parametrize(
    ("launcher", "recipe", "fault"),
    [
        ("torchrun", "lit_lora_pretrain", "cut off"),
        ("accelerate", "qlora_moe", "killed"),
        ("deepspeed", "zero_lora", "cut off"),
    ],
)
def test_a_launcher_on_each_host(launcher, recipe, fault, on, model_of, pairs, tmp_path):
    training = Training(recipe, model_of("mixtral" if recipe == "qlora_moe" else "llama"), pairs, tmp_path)

    def start():
        command, place = (
            ["bash", f"launch/{launcher}.sh", *training.arguments],
            {"NODES": 2, "GPUS": 1, "MASTER_ADDR": FIRST},
        )
        return [
            Shell(tmp_path / f"{host}.log", *on(host), *command, NODE_RANK=n, **place) for n, host in enumerate(HOSTS)
        ]

    wait, shells = training.hold(), start()
    wait()
    processes = processes_of(FIRST) + processes_of(SECOND)
    if fault == "cut off":
        sh("ip", "-n", SECOND, "link", "set", "lan", "down")
    else:
        subprocess.run(f"ip netns pids {SECOND} | xargs kill -KILL", shell=True)
    training.release()
    assert_all_end(processes, 18 + 60)
    assert all(shell.process.wait() for shell in shells)
    assert fault == "killed" or "The run stalled" in shells[0].log.read_text()
    sh("ip", "-n", SECOND, "link", "set", "lan", "up")

    wait, shells = training.hold(), start()
    wait()
    shells[1].process.terminate()
    until(lambda: "Stopping" in shells[1].log.read_text())
    training.release()
    assert "Stopped and saved after step 3" in [shell.wait() for shell in shells][0]
    assert "Done:" in [shell.wait() for shell in start()][0]
    training.assert_ends_as_one_process()


def test_a_hostfile_over_sshd(on, model_of, pairs, tmp_path):
    require("sshd", "ssh", "ssh-keygen")
    for key in ("host", "user"):
        sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key)
    settings = {
        "HostKey": tmp_path / "host",
        "AuthorizedKeysFile": tmp_path / "user.pub",
        "StrictModes": "no",
        "PidFile": "none",
    }
    (tmp_path / "sshd_config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    (tmp_path / "known").write_text(f"* {(tmp_path / 'host.pub').read_text()}")
    Path("/run/sshd").mkdir(exist_ok=True)
    for host in HOSTS:
        sh(*on(host), shutil.which("sshd"), "-f", tmp_path / "sshd_config")
    (tmp_path / "hostfile").write_text(f"# two hosts\r\n{FIRST} slots=1\r\n{SECOND} slots=1\r\n")
    training = Training("coder_sft", model_of(), pairs | {"system_prompt": "it's $HOME\nand more"}, tmp_path)
    ssh = f"ssh -F none -i {tmp_path}/user -o UserKnownHostsFile={tmp_path}/known"

    def start():
        command = [*on(FIRST), "bash", "launch/deepspeed.sh", *training.arguments]
        return Shell(tmp_path / "log", *command, HOSTFILE=tmp_path / "hostfile", SSH=ssh, HF_TOKEN="hf_hush")

    wait, shell = training.hold(), start()
    wait()
    processes = [process for host in HOSTS for process in processes_of(host) if process.name() != "sshd"]
    assert (tmp_path / "held-1").read_text() == "hf_hush" and "hush" not in sh("ps", "-eww", "-o", "args")
    sh("ip", "-n", SECOND, "link", "set", "lan", "down")
    training.release()
    assert "The run stalled" in shell.wait(1, seconds=18 + 60)
    sh("ip", "-n", SECOND, "link", "set", "lan", "up")
    assert_all_end(processes)
    until(lambda: subprocess.run([*on(FIRST), *ssh.split(), SECOND, "true"]).returncode == 0)  # ARP takes a moment

    wait, shell = training.hold(), start()
    wait()
    os.killpg(shell.process.pid, signal.SIGINT)
    until(lambda: "Stopping" in shell.log.read_text())
    training.release()
    assert "Stopped and saved after step 3" in shell.wait()
    assert "Done:" in start().wait()
    training.assert_ends_as_one_process()


SLURM = """
ClusterName=test
SlurmctldHost={host}(10.77.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
KillWait=60
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
NodeName={host} NodeAddr=10.77.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def test_slurm_saves_before_the_time_limit_requeues_and_finishes(on, model_of, pairs, tmp_path, monkeypatch):
    require("munged", "mungekey", "slurmctld", "slurmd", "sbatch")
    (tmp_path / "slurm.conf").write_text(SLURM.format(host=FIRST, folder=tmp_path))
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but v2 would want a mount and systemd
    (tmp_path / "spool").mkdir()
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("GPUS", "2")
    monkeypatch.chdir(ROOT)
    sh("mungekey", "--keyfile", tmp_path / "munge.key")
    files = [f"--{name}-file={tmp_path}/munge.{name}" for name in ("key", "pid", "log", "seed")]
    sh(*on(FIRST), "munged", "--force", f"--socket={tmp_path}/munge.socket", *files)
    for daemon in ("slurmctld", "slurmd"):
        Shell(tmp_path / f"{daemon}.out", *on(FIRST), daemon, "-D")
    training, log = Training("qlora_moe", model_of("mixtral"), pairs, tmp_path), tmp_path / "job.log"

    def slurm(*command):
        return sh(*on(FIRST), *command)

    wait = training.hold()
    options = ["--parsable", "--time", "60", "--output", log]
    job = slurm("sbatch", *options, "launch/slurm.sh", *training.arguments, "--stall_minutes", "5").strip()
    wait()
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=14")  # so its last 15 minutes have begun
    until(lambda: "Stopping" in log.read_text())
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    training.release()
    until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job), 400)
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    assert "Stopped and saved after step 3" in log.read_text() and "Done:" in log.read_text()
    training.assert_ends_as_one_process()

    shutil.rmtree(training.run)
    wait = training.hold()
    job = slurm("sbatch", *options, "launch/slurm.sh", *training.arguments).strip()
    wait()
    slurm("scancel", job)
    time.sleep(5)
    training.release()
    until(lambda: not slurm("squeue", "--noheader"))
    assert (training.run / "checkpoint-3").exists(), log.read_text()
