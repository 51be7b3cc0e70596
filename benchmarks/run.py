"""`make bench ARGS='qlora_moe data'` runs those benchmarks; with no names, all of them."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks import edits, scaling, tokenising, versus
from benchmarks.limits import limits
from benchmarks.techniques import techniques
from common import ranks
from common.flags import Flags

WITH_PEER = {"dpo": edits.dpo, "data": tokenising.data}
WITHOUT_PEER = {"techniques": techniques, "corpus": scaling.corpus, "loading": scaling.loading}
WITHOUT_PEER |= {"own_loss": edits.own_loss, "limits": limits}


def matrix_rate() -> float:
    """Of large products in the compute dtype, in floating-point operations a second."""
    size = 8192 if torch.cuda.is_available() else 2048
    matrix, seconds = torch.randn(size, size, device=ranks.device()).to(Flags().compute_dtype), []
    for _ in range(5):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def main() -> None:
    known = [*versus.WORKLOADS, *WITH_PEER, *WITHOUT_PEER, "gpu_model"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(known))
    parser.add_argument("--rounds", type=int, default=3, help="alternating runs of each side; the median counts")
    parser.add_argument("--profile", action="store_true", help="show where a recipe's time goes, instead of its peer")
    parser.add_argument("--json", metavar="FILE", help="where gpu_model also writes its figures")
    parser.add_argument("--long", action="store_true", help="gpu_model prices the longest rows on one GPU instead")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no benchmark {', '.join(unknown)}; choose from {', '.join(known)}")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    rate = matrix_rate()
    print(f"{hardware}, {Flags().compute_dtype}, {rate / 1e9:,.0f} GFLOP/s in large matmuls")
    for name in arguments.names or (versus.WORKLOADS if arguments.profile else known):
        print(f"{name}:", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if name == "gpu_model":  # in a process of its own, which pretends to have a GPU
                options = [f"--{name}" for name in ("profile", "long") if getattr(arguments, name)]
                if arguments.json:
                    options += ["--json", arguments.json]
                subprocess.run([sys.executable, "-m", "benchmarks.gpu_model", *options], check=True)
            elif name in WITH_PEER:
                WITH_PEER[name](Path(folder), arguments.rounds)
            elif name in WITHOUT_PEER:
                WITHOUT_PEER[name](Path(folder))
            elif arguments.profile:
                versus.profile(versus.WORKLOADS[name], Path(folder))
            else:
                versus.compare(versus.WORKLOADS[name], Path(folder), arguments.rounds, rate)


if __name__ == "__main__":
    main()
