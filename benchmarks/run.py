"""`make bench ARGS='qlora_moe data'` runs those benchmarks; with no names, all of them."""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import scaling, versus
from common import ranks
from common.flags import Flags

SCALING = {"data": scaling.data, "corpus": scaling.corpus, "loading": scaling.loading}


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
    known = [*versus.WORKLOADS, *SCALING]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(known))
    parser.add_argument("--rounds", type=int, default=3, help="alternating runs of each side; the median counts")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no benchmark {', '.join(unknown)}; choose from {', '.join(known)}")
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, {Flags().compute_dtype}, {matrix_rate() / 1e9:,.0f} GFLOP/s in large matrix products")
    for name in arguments.names or known:
        print(f"{name}:", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if name in SCALING:
                SCALING[name](Path(folder))
            else:
                versus.compare(name, Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
