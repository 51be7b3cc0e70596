"""`main(Config(...))` from a program or a notebook."""

import pytest

from tests.harness import run
from tests.resumable import RECIPES

PROGRAM = """
import os, signal, sys
import torch.distributed as dist
from common.run import read_metrics
from recipes.{recipe} import Config, main

def state():
    return dict(os.environ), [signal.getsignal(number) for number in signal.valid_signals()], dist.is_initialized()

before = state()
flags = dict(model=sys.argv[1], max_steps=2, dtype="fp32", learning_rate=3e-3, **{more})
config = Config(output_dir="a", stop_after_steps=1, **flags)
main(config)
assert state() == before and config.data is None
config.stop_after_steps = None
main(config)
main(Config(output_dir="b", **flags))
assert state() == before
"""


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        *((recipe, {}) for recipe in RECIPES),
        ("coder_sft", {"deepspeed": "zero2.json"}),
        ("qlora_moe", {"deepspeed": "zero3.json"}),
    ],
    ids=str,
)
def test_runs_in_one_process_are_alike_and_leave_nothing_behind(recipe, more, model_of, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM.format(recipe=recipe, more=more))
    result = run(tmp_path / "program.py", model_of(num_hidden_layers=7), cwd=tmp_path)
    assert "Resuming from a/checkpoint-1" in result.output and result.output.count("Done: 2 steps") == 2
    losses = []
    for name in "ab":
        result.folder = tmp_path / name
        losses.append(result.series("train/loss") + result.series("eval/loss")[-1:])
    assert losses[0] == losses[1]
