"""A run that runs out of memory says so, and the same command goes on with smaller micro-batches."""

import json

import pytest

from tests.harness import Job, refused, run
from tests.reference import assert_same_run

# In the third step, one rank's first block fails.
INJECTION = """
import os, torch
from common.run.training import TrainingRun
from fast_lm.model import blocks

steps, start_step, forward = [], TrainingRun.start_step, blocks.GatedMLP.forward
TrainingRun.start_step = lambda run, step: steps.append(step) or start_step(run, step)

def fail(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

def failing(mlp, x):
    result = forward(mlp, x)
    if 3 in steps and result.requires_grad and os.environ.get("RANK", "0") == "{rank}":
        result.register_hook(fail) if {in_backward} else fail()
    return result

blocks.GatedMLP.forward = failing
"""
FLAGS = {
    "qlora_moe": {},
    "coder_sft": {},
    "zero_lora": {"zero_stage": 2},
    "lit_lora_pretrain": {"lora_dropout": 0, "warmup_steps": 0},
    "eagle_draft": {"ttt_steps": 2, "draft_vocab_size": 160},
}


@pytest.mark.parametrize("recipe", FLAGS)
def test_the_same_command_goes_on_and_ends_as_the_plain_run(recipe, model_of, pairs, tmp_path):
    flags = {"model": model_of(num_hidden_layers=8), "max_steps": 4, "learning_rate": 3e-3, **pairs, **FLAGS[recipe]}
    flags |= {"micro_batch_size": 4, "save_steps": 100}
    plain = run(recipe, output_dir=tmp_path / "plain", **flags)
    in_backward = list(FLAGS).index(recipe) % 2 == 1

    injection = INJECTION.format(rank=0, in_backward=in_backward)
    message = refused(recipe, output_dir=tmp_path / "one", before=injection, **flags)
    assert "Out of memory on rank 0 at step 3" in message and "2.00 GiB" in message and "from step 2, which" in message
    resumed = run(recipe, output_dir=tmp_path / "one", **flags)
    assert "checkpoint-2" in resumed.output and resumed.plan["micro_batch_tokens"] < plain.series("train/tokens")[2]
    assert_same_run(resumed, plain)

    flags |= {"output_dir": tmp_path / "two", "ranks": 2, "micro_batch_size": 2, "save_steps": 1}
    job = Job(recipe, before=INJECTION.format(rank=1, in_backward=not in_backward), **flags)
    job.wait_for(lambda: "Out of memory on rank 1" in job.output)
    job.kill()  # as a launcher does
    resumed = run(recipe, **flags)
    assert "Memory ran out before" in resumed.output
    assert_same_run(resumed, plain)


def test_a_fallback_of_any_rank_is_said_once_and_recorded(model_of, pairs, tmp_path):
    before = "import os; from fast_lm.ops import fallbacks; os.environ['RANK'] == '1' and fallbacks.note('A slow way.')"
    result = run("qlora_moe", model=model_of(), output_dir=tmp_path, ranks=2, before=before, max_steps=2, **pairs)
    assert result.output.count("A slow way.") == 1
    assert json.loads((tmp_path / "fallbacks.json").read_text()) == {"A slow way.": [1]}
