"""Edits that users make to their copy of a recipe."""

import pytest
import torch

from tests import reference
from tests.harness import ROOT, refused, run, tool
from tests.reference import chat_rows, mean_loss, stock_model, with_adapter


@pytest.fixture
def edited(model_of, pairs, tmp_path):
    def edited(old, new, launch=run, **flags):
        source = (ROOT / "recipes" / "qlora_moe.py").read_text()
        assert source.count(old) == 1
        (tmp_path / "mine.py").write_text(source.replace(old, new))
        flags |= {"model": model_of("mixtral"), "output_dir": tmp_path / "run", "max_steps": 4, "learning_rate": 0.01}
        return launch(tmp_path / "mine.py", **pairs, **flags)

    return edited


def test_adapters_of_two_ranks_all_train_export_and_merge(edited, model_of, pairs):
    call = "    set_precision(lm, config.compute_dtype)\n"
    result = edited(
        call, "    adapt(lm, config, routed_experts(lm), Lora(2, 6))\n" + call, lora_experts=False, lora_r=4
    )
    moved = {key for key, tensor in reference.final_tensors(result).items() if "lora_B" in key and tensor.any()}
    assert sum("experts" in key for key in moved) == 4 and sum("self_attn" in key for key in moved) == 8
    held_out = chat_rows(pairs["eval_data"])
    loss = mean_loss(with_adapter(stock_model(model_of("mixtral"), bits=4), result.final), held_out)
    assert loss.item() == pytest.approx(result.series("eval/loss")[-1], rel=1e-4)
    run(tool("merge"), result.folder, "--dtype", "fp32")
    expected = mean_loss(with_adapter(stock_model(model_of("mixtral")), result.final), held_out)
    torch.testing.assert_close(mean_loss(stock_model(result.folder / "merged"), held_out), expected)


def test_checkpoints_with_an_attachment_are_pruned_and_own_warnings_show(edited):
    own = 'run.save(step, {"mine.txt": "x"}); __import__("warnings").warn("a word of my own")'
    result = edited("run.save(step)", own, save_steps=1, keep_checkpoints=1)
    assert [path.parent.name for path in result.folder.glob("checkpoint-*/mine.txt")] == ["checkpoint-4"]
    assert "a word of my own" in result.output


def test_a_loop_that_does_not_end_its_steps_is_told_so(edited):
    assert "must call run.end_step" in edited("run.end_step(", "(", launch=refused)
