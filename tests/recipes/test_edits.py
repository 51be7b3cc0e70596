"""Edits that users make to their copy of a recipe."""

import subprocess
import sys

import pytest
import torch

from llm_recipes import new
from tests import reference
from tests.harness import ROOT, command, refused, run
from tests.reference import chat_rows, mean_loss, stock_model, with_adapter


@pytest.fixture
def edited(model_of, pairs, tmp_path):
    def edited(old, new, launch=run, **flags):
        source = (ROOT / "recipes" / "qlora_moe.py").read_text()
        assert source.count(old) == 1
        (tmp_path / "mine.py").write_text(source.replace(old, new))
        flags = {
            "model": model_of("mixtral"),
            "output_dir": tmp_path / "run",
            "max_steps": 4,
            "learning_rate": 0.01,
        } | flags
        return launch(tmp_path / "mine.py", **pairs, **flags)

    return edited


def test_adapters_of_two_ranks_all_train_export_and_merge(edited, model_of, pairs):
    call = "    add_adapters(lm, config, adapters)\n"
    more = '    add_adapters(lm, config, LoraConfig(r=2, lora_alpha=6, target_modules=["experts"]))\n'
    result = edited(call, call + more, lora_experts=False, lora_r=4)
    moved = {key for key, tensor in reference.final_tensors(result).items() if "lora_B" in key and tensor.any()}
    assert sum("experts" in key for key in moved) == 4 and sum("self_attn" in key for key in moved) == 8
    held_out = chat_rows(pairs["eval_data"])
    loss = mean_loss(with_adapter(stock_model(model_of("mixtral"), bits=4), result.final), held_out)
    assert loss.item() == pytest.approx(result.series("eval/loss")[-1], rel=1e-4)
    command("merge", result.folder, "--dtype", "fp32")
    expected = mean_loss(with_adapter(stock_model(model_of("mixtral")), result.final), held_out)
    torch.testing.assert_close(mean_loss(stock_model(result.folder / "merged"), held_out), expected)


def test_checkpoints_with_an_attachment_are_pruned_and_own_warnings_show(edited):
    own = 'run.save(step, {"mine.txt": "x"}); __import__("warnings").warn("a word of my own")'
    result = edited("run.save(step)", own, save_steps=1, keep_checkpoints=1)
    assert [path.parent.name for path in result.folder.glob("checkpoint-*/mine.txt")] == ["checkpoint-4"]
    assert "a word of my own" in result.output


def test_a_loop_that_does_not_end_its_steps_is_told_so(edited):
    assert "must call run.end_step" in edited("run.end_step(batches, step_loss,", "(", launch=refused)


def test_options_of_the_lora_config_reach_the_adapter_and_a_change_of_them_is_no_resume(edited, model_of, pairs):
    options = (
        'LoraConfig(\n        layers_to_transform=[1], rank_pattern={"q_proj": 2}, alpha_pattern={"experts": %d},\n'
    )
    result = edited("LoraConfig(\n", options % 3)
    tensors = reference.final_tensors(result)
    assert all(".layers.1." in key for key in tensors)
    assert len(tensors["base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight"]) == 2
    loss = mean_loss(
        with_adapter(stock_model(model_of("mixtral"), bits=4), result.final), chat_rows(pairs["eval_data"])
    )
    assert loss.item() == pytest.approx(result.series("eval/loss")[-1], rel=1e-4)
    assert "other adapters" in edited("LoraConfig(\n", options % 5, launch=refused)


BUILD = "    model = FastLM(lm, config)\n"


@pytest.mark.parametrize("module", ["model.layers.0.mlp", "model.layers.0.post_attention_layernorm", "lm_head"])
def test_a_hook_from_before_fast_lm_takes_effect(module, edited, model_of, pairs):
    hook = f'    lm.get_submodule("{module}").register_forward_hook(lambda module, inputs, output: output * 0.5)\n'
    result = edited(BUILD, hook + BUILD, model=model_of(), max_steps=1)
    stock, rows = stock_model(model_of(), bits=4), chat_rows(pairs["eval_data"])
    plain = mean_loss(stock, rows).item()
    stock.get_submodule(module).register_forward_hook(lambda module, inputs, output: output * 0.5)
    assert result.series("eval/loss")[0] == pytest.approx(mean_loss(stock, rows).item(), rel=1e-5)
    assert result.series("eval/loss")[0] != pytest.approx(plain, rel=1e-5)


def test_a_hook_inside_an_mlp_sees_all_tokens_even_with_tiles(edited, model_of):
    hook = """    lengths = []
    lm.model.layers[0].self_attn.o_proj.register_forward_hook(lambda m, i, o: lengths.append(o.shape[-2]))
    lm.model.layers[0].mlp.down_proj.register_forward_hook(lambda m, i, o: print("same", o.shape[-2] == lengths[-1]))
"""
    output = edited(BUILD, BUILD + hook, model=model_of(), max_steps=1, mlp_tiles=2).output
    assert "same True" in output
    assert "same False" not in output


def test_a_start_that_failed_before_a_checkpoint_leaves_the_batch_open(model_of, pairs, tmp_path):
    flags = pairs | {"model": model_of(), "output_dir": tmp_path, "global_batch_size": None, "max_steps": 1}
    fails = "import common.run; common.run.TrainingRun.start_step = None"
    run("coder_sft", per_device_train_batch_size=8, before=fails, expect=1, **flags)
    assert run("coder_sft", per_device_train_batch_size=2, **flags).plan["global_batch_size"] == 2


def test_a_stop_that_is_reached_already_leaves_a_finished_run_as_it_is(model_of, pairs, tmp_path):
    flags = pairs | {"model": model_of(), "output_dir": tmp_path}
    run("qlora_moe", max_steps=1, **flags)
    assert "Remove or raise --stop_after_steps" in run("qlora_moe", max_steps=3, stop_after_steps=1, **flags).output
    assert (tmp_path / "completed").exists()
    assert (tmp_path / "final").exists()


def test_new_defaults_reach_the_run(model_of, pairs, tmp_path):
    source = (ROOT / "recipes" / "qlora_moe.py").read_text()
    new = (
        f'    data: str = flag("{pairs["data"]}")\n    use_rslora: bool = flag(True)\n    lora_r: int | None = flag(4,'
    )
    (tmp_path / "mine.py").write_text(source.replace("    lora_r: int | None = flag(None,", new))
    flags = pairs | {"model": model_of("mixtral"), "max_steps": 3, "learning_rate": 0.01}
    by_default = run(tmp_path / "mine.py", output_dir=tmp_path / "a", **flags | {"data": None})
    by_flags = run("qlora_moe", "--use_rslora", lora_r=4, output_dir=tmp_path / "b", **flags)
    reference.assert_same_weights(by_default, by_flags, exact=True)


def test_every_example_edit_passes_ruff_and_mypy_once_it_is_applied(tmp_path):
    copies = [
        new.copy_recipe(recipe.stem, str(tmp_path / f"{recipe.stem}_{edit}"), edit)
        for recipe in ROOT.glob("recipes/*.py")
        for edit in new.edits_of(recipe)
    ]
    assert len(copies) >= 9
    for words in (["ruff", "check", "--config"], ["mypy", "--config-file"]):
        command_line = [sys.executable, "-m", *words, "pyproject.toml", *copies]
        result = subprocess.run(command_line, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
