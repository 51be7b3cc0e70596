"""Where a step waits for the device, counted rather than timed."""

from collections import Counter

import pytest

from tests.harness import run
from tests.resumable import RECIPES, starter


@pytest.fixture
def waits_of(model_of, pairs, tmp_path_factory):
    def waits(name, chunk_elements=None, **flags):
        folder = tmp_path_factory.mktemp("waits")
        before = f"from tests import waits; waits.record({str(folder / 'log')!r}, {chunk_elements})"
        flags |= {"ranks": 1, "max_steps": 3, "save_steps": 9, "eval_steps": 9, "before": before}
        flags |= {"cache_features": False} if name == "eagle_draft" else {}
        starter(name, model_of, pairs)(run, folder / "run", **flags)
        return Counter((folder / "log").read_text().split())

    return waits


@pytest.mark.parametrize("name", RECIPES)
def test_a_step_waits_for_the_device_equally_often_for_any_number_of_micro_batches(name, waits_of):
    waits = waits_of(name, micro_batch_size=1)
    assert waits.total()  # the step's end
    assert waits == waits_of(name, micro_batch_size=4)


def test_experts_too_large_for_one_chunk_wait_once_in_each_layer(waits_of):
    waits = waits_of("qlora_moe", chunk_elements=1, micro_batch_size=4, gradient_checkpointing=True)
    assert waits["recompute.py:recall"] == 2
    assert "experts.py:_compute" not in waits
