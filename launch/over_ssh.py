"""`over_ssh.py LAUNCHER RECIPE [flags]` runs a launcher on every host of HOSTFILE. launch/common.sh starts it.

Each host gets its script through ssh's standard input, so that no token shows in a process list. That input then stays
open: when it ends, by a stop request or a lost connection, the host's ranks save and stop.
"""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

PASSED_ON = re.compile(
    r"(HF|HUGGING\w*|TRANSFORMERS|TOKENIZERS|WANDB|NCCL|GLOO|UCX|FI|CUDA|(PY)?TORCH\w*|TRITON|DS|OMP|MKL|SSL)_\w+"
    r"|PYTHON\w*|PATH|LD_LIBRARY_PATH|XDG_CACHE_HOME|(?i:\w+_proxy)|\w+_CA_BUNDLE|LANG|LC_ALL"
    r"|DEVICE|GPUS|MASTER_PORT|GRACE_SECONDS|VERBOSE|REGENERATE_API_KEY"
)
SSH_OPTIONS = "-T -o BatchMode=yes -o ConnectTimeout=30 -o ServerAliveInterval=15 -o ServerAliveCountMax=20".split()


def refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def read_hosts(path: Path) -> list[tuple[str, str | None]]:
    """Returns each host with its slots, if the file states them."""
    example = "It lists one node a line, as in: node1 slots=8"
    if not path.is_file():
        refuse(f"No HOSTFILE at {path}. {example}")
    hosts = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), start=1):
        if line := line.partition("#")[0].strip():
            if not (match := re.fullmatch(r"(\w[\w.@:-]*)(?:\s+slots\s*=\s*(\d+))?", line)):
                refuse(f"{path}, line {number}: cannot read {line!r}. {example}")
            hosts.append((match[1], match[2]))
    if not 0 < (wanted := int(os.environ.get("NODES") or len(hosts))) <= len(hosts):
        refuse(f"{path} lists {len(hosts)} hosts, and NODES={wanted or 1} are needed. {example}")
    return hosts[:wanted]


def shared_variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if PASSED_ON.fullmatch(name)}
    files = [folder / os.environ.get("DS_ENV_FILE", ".deepspeed_env") for folder in (Path.home(), Path.cwd())]
    for line in (line for path in files if path.is_file() for line in path.read_text().splitlines()):
        if setting := re.fullmatch(r"\s*(\w+)=(.*)", line):
            variables[setting[1]] = setting[2].strip().strip("\"'")
    return variables


def script_for(variables: dict[str, str], command: list[str]) -> str:
    exports = shlex.join(f"{name}={value}" for name, value in variables.items())
    # In braces, so that bash has read all of it before the listener takes over the input.
    return f"""{{
cd {shlex.quote(os.getcwd())} && export {exports} || exit 2
exec 3<&0
(trap '' TERM USR1 HUP; read -r -u 3 signal; kill -"${{signal:-TERM}}" $$) >/dev/null 2>&1 &
exec bash {shlex.join(command)} </dev/null 3<&-
}}
"""


def main() -> None:
    hosts, mailbox = read_hosts(Path(os.environ["HOSTFILE"])), Path(os.environ["RECIPES_SIGNALS"])
    ssh, launcher = [*shlex.split(os.environ.get("SSH") or "ssh"), *SSH_OPTIONS], os.getppid()
    variables = shared_variables() | {"NODES": str(len(hosts)), "MASTER_ADDR": os.environ.get("MASTER_ADDR", "")}
    if not variables["MASTER_ADDR"]:  # the first host's name may be an alias that only ssh knows
        settings = subprocess.run([*ssh, "-G", hosts[0][0]], capture_output=True, text=True).stdout
        variables["MASTER_ADDR"] = next(iter(re.findall(r"(?m)^hostname (\S+)", settings)), hosts[0][0])
    if (slots := hosts[0][1]) and (slots != "1" or "DEVICE" in variables):
        variables.setdefault("GPUS", slots)
    sessions = [subprocess.Popen([*ssh, host, "bash", "-s"], stdin=subprocess.PIPE, bufsize=0) for host, _ in hosts]

    def send(session: subprocess.Popen[bytes], text: str, close: bool) -> None:
        assert session.stdin
        with contextlib.suppress(OSError, ValueError):  # it has ended, or was closed before
            session.stdin.write(os.fsencode(text))
            if close:
                session.stdin.close()

    for rank, session in enumerate(sessions):
        send(session, script_for(variables | {"NODE_RANK": str(rank)}, sys.argv[1:]), close=False)
    while not any(statuses := [session.poll() for session in sessions]) and None in statuses:
        if (mailbox / "stop").exists() or os.getppid() != launcher:
            for session in sessions:
                send(session, "", close=True)
        time.sleep(0.1)
    failed = next((index for index, status in enumerate(statuses) if status), None)
    deadline = time.monotonic() + 15  # for the others to say what they saw
    for session in sessions:
        with contextlib.suppress(subprocess.TimeoutExpired):
            session.wait(max(0, deadline - time.monotonic()))
        send(session, "KILL\n", close=True)
    if failed is not None:
        time.sleep(0.5)
    for session in sessions:
        session.kill()
    if failed is not None and statuses[failed] == 255:
        refuse(f"ssh to {hosts[failed][0]} failed or was cut. It must work with no password; set SSH to add options.")
    sys.exit(0 if failed is None else statuses[failed])


if __name__ == "__main__":
    main()
