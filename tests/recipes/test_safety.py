"""No step is lost, no file is overwritten, and a run resumes only as itself."""

import json
import shutil

import pytest

from tests.harness import ROOT, Job, command, listening_addresses, refused, run
from tests.reference import assert_same_weights
from tests.resumable import RECIPES, starter

FAILS_AFTER_TRAINING = """
import common.run.evaluate as module
batches, calls = module.make_micro_batches, []
def failing(*arguments):
    calls.append(1)
    if len(calls) > 1:
        raise RuntimeError("injected")
    return batches(*arguments)
module.make_micro_batches = failing
"""


@pytest.mark.parametrize("name", RECIPES)
def test_an_error_in_an_evaluation_loses_no_step(name, model_of, pairs, tmp_path):
    start, flags = starter(name, model_of, pairs), {"ranks": 1, "max_steps": 2, "save_steps": 9, "eval_steps": 9}
    output = start(run, tmp_path / "run", before=FAILS_AFTER_TRAINING, expect=1, **flags).output
    step = 1 if name == "lit_lora_pretrain" else 2  # it evaluates after its first step
    assert f"Step {step} is saved" in output
    result = start(run, tmp_path / "run", **flags)
    assert f"checkpoint-{step}" in result.output
    assert_same_weights(result, start(run, tmp_path / "plain", **flags), exact=True)


@pytest.mark.parametrize("name", RECIPES)
def test_an_error_in_one_ranks_evaluation_loses_no_step(name, model_of, pairs, tmp_path):
    start, flags = starter(name, model_of, pairs), {"ranks": 2, "max_steps": 2, "save_steps": 9, "eval_steps": 9}
    on_rank_1 = FAILS_AFTER_TRAINING.replace("> 1:", '> 1 and __import__("os").environ["RANK"] == "1":')
    job = start(Job, tmp_path / "run", before=on_rank_1, **flags)
    job.wait_for(lambda: "is saved" in job.output)
    job.kill()
    result = start(run, tmp_path / "run", **flags)
    assert f"checkpoint-{1 if name == 'lit_lora_pretrain' else 2}" in result.output
    assert [line["step"] for line in result.metrics] == [0, 1, 2]
    plain = start(run, tmp_path / "plain", **flags)
    assert_same_weights(result, plain, exact=True)
    assert not list(plain.folder.glob(".partial-*"))


def test_a_score_finds_its_rows_after_the_data_has_moved(model_of, pairs, tmp_path):
    (script := tmp_path / "score.py").write_text("def f(answer, expected, row):\n    return len(row['prompt'])\n")
    flags = pairs | {"model": model_of(), "output_dir": tmp_path / "run", "max_steps": 2, "eval_score": f"{script}:f"}
    run("qlora_moe", stop_after_steps=1, **flags)
    moved = shutil.copy(pairs["eval_data"], tmp_path / "moved.jsonl")
    first, last = run("qlora_moe", **flags | {"eval_data": moved}).series("eval/score")
    assert first == last > 0
    assert str(moved) in (tmp_path / "run" / "samples.jsonl").read_text()


def test_a_result_has_no_local_path_and_fills_a_folder_that_exists(model_of, pairs, tmp_path):
    result = run("qlora_moe", model=model_of(), output_dir=tmp_path / "run", max_steps=1, **pairs)
    (volume := tmp_path / "volume").mkdir()
    inode = volume.stat().st_ino  # a mount point cannot be replaced
    command("export", result.final, format="peft", output_dir=volume)
    assert volume.stat().st_ino == inode
    assert sorted(path.name for path in volume.iterdir()) == sorted(path.name for path in result.final.iterdir())
    for path in [*volume.iterdir(), *result.final.iterdir()]:
        assert str(model_of().parent).encode() not in path.read_bytes(), path


def test_other_tokens_in_as_many_rows_stop_a_resume(model_of, pairs, tmp_path):
    flags = pairs | {"model": model_of(), "output_dir": tmp_path / "run", "max_steps": 2, "cache_dir": tmp_path / "a"}
    run("qlora_moe", stop_after_steps=1, **flags)
    other_reading = "from common.data.rows import Row; of = Row.of; Row.of = lambda ids, *rest: of(ids[::-1], *rest)"
    assert "other tokens" in refused("qlora_moe", before=other_reading, **flags | {"cache_dir": tmp_path / "b"})


def test_a_score_that_fails_late_loses_no_step_and_no_answer(model_of, pairs, tmp_path):
    script = tmp_path / "score.py"
    script.write_text("calls = []\ndef late(*row):\n    calls.append(1)\n    return 1 / (3 - len(calls))\n")
    flags = pairs | {"model": model_of(), "output_dir": tmp_path / "run", "max_steps": 2, "eval_steps": 9}
    flags |= {"eval_score": f"{script}:late", "eval_samples": 2, "ranks": 2}
    output = refused("qlora_moe", **flags)
    assert "ZeroDivisionError" in output
    assert "Step 2 is saved" in output
    assert "Done: 2 steps" in run("qlora_moe", **flags).output

    words = ["eval", tmp_path / "run", "--data", pairs["eval_data"], "--score", f"{script}:late", "--max_new_tokens", 2]
    assert "would be lost" in command(*words, output=script, expect=2)
    command(*words, output=tmp_path / "scores.json", expect=2)
    assert len(json.loads((tmp_path / "scores.json").read_text())["samples"]) == 3


def test_an_edited_copy_is_another_run_unless_only_comments_changed(model_of, pairs, tmp_path):
    source, copy = (ROOT / "recipes" / "qlora_moe.py").read_text(), tmp_path / "mine.py"
    flags = pairs | {"model": model_of(), "max_steps": 9, "cwd": tmp_path}
    copy.write_text(source)
    run(copy, stop_after_steps=1, **flags)
    (first,) = tmp_path.glob("runs/*")
    copy.write_text(source.replace("# EDIT", "# mine").replace("The loop without", "My loop without"))
    assert "Resuming" in run(copy, stop_after_steps=2, **flags).output

    copy.write_text(source.replace("loss = token_losses.sum()", "loss = -token_losses.sum()"))
    assert "--accept edited_recipe" in refused(copy, output_dir=first, **flags)
    assert "Starting" in run(copy, stop_after_steps=1, **flags).output
    assert len(list(tmp_path.glob("runs/*"))) == 2
    assert "checkpoint-2" in run(copy, output_dir=first, accept="edited_recipe", stop_after_steps=3, **flags).output
    assert len(json.loads((first / "run.json").read_text())["starts"]) == 3


def test_an_adapter_on_other_weights_of_the_same_name_is_refused(model_of, pairs, tmp_path):
    run("qlora_moe", model=shutil.copytree(model_of(), tmp_path / "a" / "base"), output_dir=tmp_path / "first", **pairs)
    other = shutil.copytree(model_of(initializer_range=0.05), tmp_path / "b" / "base")
    flags = pairs | {"init_adapter": tmp_path / "first", "output_dir": tmp_path / "second", "max_steps": 1}
    assert "--accept other_base" in refused("qlora_moe", model=other, **flags)


@pytest.mark.parametrize(("name", "dry_run"), [("plan.json", False), ("preview.jsonl", True)])
def test_a_users_file_is_never_replaced(name, dry_run, model_of, pairs, tmp_path):
    for own in (name, ".partial-notes"):
        (tmp_path / own).write_text("mine")
    flags = pairs | {"model": model_of(), "output_dir": tmp_path, "max_steps": 1}
    assert "would be replaced" in refused("qlora_moe", dry_run=dry_run, **flags)
    assert (tmp_path / name).read_text() == "mine"
    (tmp_path / name).unlink()
    run("qlora_moe", **flags)
    assert (tmp_path / ".partial-notes").exists()


@pytest.mark.parametrize(
    "small",
    [
        "import shutil, types; shutil.disk_usage = lambda path: types.SimpleNamespace(free=1000)",
        "import psutil, types; psutil.virtual_memory = lambda: types.SimpleNamespace(total=1000)",
    ],
    ids=["disk", "memory"],
)
def test_a_run_without_room_stops_before_it_starts(small, model_of, pairs, tmp_path):
    output = refused("coder_sft", model=model_of(), output_dir=tmp_path / "run", before=small, **pairs)
    assert "--accept no_room" in output
    assert not (tmp_path / "run").exists()


def test_another_models_cache_is_no_room_for_this_one(model_of, pairs, tmp_path):
    cache = tmp_path / "cache"
    (cache / "quantized" / "other").mkdir(parents=True)
    (cache / "quantized" / "other" / "0.bin").write_bytes(bytes(10**6))
    full = "from fast_lm.plan import memory; memory.free_bytes = lambda path: 0 if path.name == 'cache' else 10**9"
    flags = {"model": model_of(), "cache_dir": cache, "output_dir": tmp_path / "run", **pairs}
    assert "Move --cache_dir" in refused("qlora_moe", before=full, **flags)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", RECIPES)
def test_a_run_listens_only_on_loopback(name, ranks, model_of, pairs, tmp_path):
    job = starter(name, model_of, pairs)(Job, tmp_path, ranks=ranks, max_steps=10**6)
    job.wait_for(lambda: any(tmp_path.glob("checkpoint-*")))
    addresses = listening_addresses(*(process.pid for process in job.processes))
    job.kill()
    assert addresses == {"127.0.0.1"} or (ranks == 1 and not addresses)


def test_a_run_avoids_cudnn_attention(model_of, pairs, tmp_path):
    spy = "import torch; flag = torch.backends.cuda.cudnn_sdp_enabled; assert flag()\n"
    spy += "torch.nn.modules.module.register_module_forward_hook(lambda *_: print('cuDNN is on') if flag() else None)"
    output = run("zero_lora", model=model_of(), output_dir=tmp_path, max_steps=1, before=spy, **pairs).output
    assert "cuDNN is on" not in output


def test_a_plan_for_ranks_that_share_short_rows(model_of, pairs, tmp_path):
    assert run("qlora_moe", "--dry_run", model=model_of(), output_dir=tmp_path, sp_size=2, plan_gpus=2, **pairs).plan
