"""--micro_batch_tokens changes how a step is split, and nothing else."""

import pytest

from tests.harness import run
from tests.reference import assert_same_run
from tests.resumable import RECIPES, starter

SPY = """
from common.data.batches import Batch
def init(self, rows, *args, init=Batch.__init__):
    init(self, rows, *args)
    if len(rows) > 1 and rows[0].origin != "probe":
        print("tokens:", len(self.input_ids), flush=True)
Batch.__init__ = init
"""


def sizes(result):
    """The tokens of each micro-batch of several rows, in training and evaluation."""
    return [int(line.split()[1]) for line in result.output.splitlines() if line.startswith("tokens:")]


@pytest.mark.parametrize("name", [*RECIPES, "qlora_moe-zero3"])
def test_a_budget_holds_and_changes_nothing(name, model_of, pairs, tmp_path):
    start, flags = starter(name, model_of, pairs), {"before": SPY, "ranks": 1, "global_batch_size": 6, "max_steps": 3}
    flags |= {} if name == "eagle_draft" else {"lora_dropout": 0}
    expected = start(run, tmp_path / "rows", micro_batch_size=6, **flags)
    first = start(run, tmp_path / "tokens", micro_batch_tokens=130, stop_after_steps=2, **flags)
    assert max(sizes(first)) <= 130 < max(sizes(expected))
    # Neither flag is part of the run's identity.
    result = start(run, tmp_path / "tokens", micro_batch_tokens=9, kernels="torch", **flags)
    assert not sizes(result)
    assert_same_run(result, expected)


def test_qlora_takes_what_fits_unless_a_size_is_given(model_of, pairs, tmp_path):
    def plan(**flags):
        flags |= {"model": model_of("mixtral"), "output_dir": tmp_path, **pairs, "global_batch_size": 10}
        found = run("qlora_moe", "--dry_run", **flags).plan
        return found["micro_batch_size"], found["micro_batch_tokens"]

    assert plan() == (10, None)
    assert plan(gpu_memory_gb=1.2)[1] < 100
    assert plan(gpu_memory_gb=1.2, micro_batch_size=3) == (3, None)
    assert plan(micro_batch_size=3, micro_batch_tokens=99) == (3, 99)
