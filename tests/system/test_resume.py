"""A run that is stopped, killed, moved or damaged goes on as if nothing had happened."""

import json
import os
import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file

from tests.harness import Job, refused, run
from tests.reference import assert_same_run, assert_same_weights
from tests.resumable import RECIPES, SETUPS, STEPS, assert_identical, starter
from tests.tiny import make_pairs, write_jsonl


@pytest.fixture(scope="module")
def setup(model_of, pairs, tmp_path_factory):
    """(start, the unbroken run)"""
    made = {}

    def setup(name="coder_sft"):
        if name not in made:
            start = starter(name, model_of, pairs)
            made[name] = start, start(run, tmp_path_factory.mktemp("unbroken"))
        return made[name]

    return setup


def at_call(function, condition, action):
    """Code for a rank to do `action` when it calls `function` with arguments `a` that meet `condition`."""
    owner, name = function.rsplit(".", 1)
    return f"""
import os, shutil, signal, time, pathlib, common.run
original = {function}
def hooked(*a, **k):
    if {condition}:
        {action}
    return original(*a, **k)
setattr({owner}, {name!r}, hooked)
"""


KILL = "os.kill(os.getpid(), signal.SIGKILL)"


@pytest.mark.parametrize("name", SETUPS)
def test_a_kill_in_the_second_epoch(name, setup, tmp_path):
    start, unbroken = setup(name)
    start(Job, tmp_path, before=at_call("common.run.TrainingRun.save", "a[1] == 5", KILL)).wait(-signal.SIGKILL)
    result = start(run, tmp_path)
    assert "checkpoint-4" in result.output
    assert_identical(result, unbroken)


@pytest.mark.parametrize(
    ("function", "condition"),
    [
        ("pathlib.Path.rename", "'tokens' in a[0].parts"),
        ("pathlib.Path.replace", "'quantized' in a[0].parts"),
        ("pathlib.Path.rename", "a[1].name == 'checkpoint-3'"),
        ("shutil.rmtree", "a[0].name == '.partial-checkpoint-1' and a[0].exists()"),
        ("pathlib.Path.rename", "a[1].name == 'final'"),
        ("pathlib.Path.replace", "a[1].name == 'completed'"),
    ],
    ids=["token cache", "weight cache", "save", "prune", "final", "mark"],
)
def test_a_kill_in_the_middle_of_writing(function, condition, setup, tmp_path):
    (start, unbroken), flags = setup(), {"folder": tmp_path / "run", "cache_dir": tmp_path / "cache"}
    start(Job, before=at_call(function, condition, KILL), **flags).wait(-signal.SIGKILL)
    assert_identical(start(run, **flags), unbroken)


@pytest.mark.parametrize(
    ("name", "flags", "first", "second"),
    [
        ("zero_lora", {"lora_dim": 0, "per_device_train_batch_size": 2}, {"ranks": 2}, {"ranks": 3}),
        (
            "zero_lora",
            {"lora_dim": 0, "per_device_train_batch_size": 4},
            {"ranks": 1, "zero_stage": 0},
            {"ranks": 2, "zero_stage": 2, "offload": True},
        ),
        ("lit_lora_pretrain", {"use_lora": False, "batch_size": 2}, {"ranks": 2}, {"ranks": 3, "micro_batch_size": 1}),
        ("lit_lora_pretrain", {"lora_dropout": 0, "batch_size": 2}, {"ranks": 2}, {"ranks": 1}),
        ("coder_sft-zero3", {"per_device_train_batch_size": 2}, {"ranks": 2}, {"ranks": 1, "deepspeed": None}),
        ("eagle_draft", {}, {"ranks": 2}, {"ranks": 1, "micro_batch_size": 1}),
    ],
    ids=str,
)
def test_resumes_on_other_ranks_with_the_same_global_batch(name, flags, first, second, model_of, pairs, tmp_path):
    start = starter(name, model_of, pairs | {"global_batch_size": None})
    unbroken = start(run, tmp_path / "unbroken", **flags | first)
    start(run, tmp_path / "run", stop_after_steps=2, **flags | first)
    result = start(run, tmp_path / "run", **flags | second)
    assert "Keeping this run's global batch of 4" in result.output
    assert_same_run(result, unbroken)
    assert_same_weights(result, unbroken)


@pytest.mark.parametrize(
    ("name", "number"), list(zip(RECIPES, [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT] * 2, strict=False))
)
def test_a_signal_to_one_rank_saves_all(name, number, setup, tmp_path):
    start, unbroken = setup(name)
    last_rank = "int(os.environ.get('RANK', 0)) == int(os.environ.get('WORLD_SIZE', 1)) - 1"
    send = at_call(
        "common.run.TrainingRun.start_step", f"a[1] == 2 and {last_rank}", f"os.kill(os.getpid(), {int(number)})"
    )
    stopped = start(run, tmp_path, save_steps=100, before=send)
    assert (tmp_path / "checkpoint-2").exists() and not stopped.final.exists()
    assert_identical(start(run, tmp_path), unbroken)


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing", "manifest"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(damage, setup, tmp_path):
    start, unbroken = setup()
    start(run, tmp_path, stop_after_steps=3)
    victim = tmp_path / "checkpoint-3" / ("checkpoint.json" if damage == "manifest" else "rank0-0.safetensors")
    content = victim.read_bytes()
    victim.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) if damage == "flipped" else content[:-9])
    if damage == "missing":
        victim.unlink()
    result = start(run, tmp_path)
    assert "checkpoint-3 is damaged" in result.output and f"Resuming from {tmp_path / 'checkpoint-2'}" in result.output
    assert_identical(result, unbroken)


def test_a_full_disk_leaves_the_last_checkpoint(setup, tmp_path):
    start, unbroken = setup()
    limit = (
        "import resource; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(resource.RLIMIT_FSIZE, "
        "(50_000,) * 2)"
    )
    assert "The disk is full" in start(
        refused, tmp_path, before=at_call("common.run.TrainingRun.save", "a[1] == 3", limit)
    )
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]
    assert_identical(start(run, tmp_path), unbroken)


def test_other_settings_are_refused_and_listed(setup, model_of, tmp_path):
    start, _ = setup()
    start(run, tmp_path / "run", stop_after_steps=2)
    changes = {
        "learning_rate": 0.5,
        "weight_decay": 0.3,
        "global_batch_size": 2,
        "model": model_of(initializer_range=0.05),
    }
    message = start(refused, tmp_path / "run", data=write_jsonl(tmp_path / "other.jsonl", make_pairs(9)), **changes)
    for words in (
        "learning_rate: was 0.002, is now 0.5",
        "weight_decay",
        "global_batch_size: was 4",
        "model (",
        "data, ",
    ):
        assert words in message
    assert "cannot be shortened" in start(refused, tmp_path / "run", max_steps=1)
    assert start(run, tmp_path / "run", max_steps=3).series("step")[-1] == 3


def test_a_run_and_its_data_can_move_and_a_finished_run_can_grow(setup, pairs, tmp_path):
    start, unbroken = setup("qlora_moe")
    start(run, tmp_path / "here", max_steps=2)
    (tmp_path / "here" / "checkpoint-1" / "notes.txt").write_text("mine")
    folder = shutil.move(tmp_path / "here", tmp_path / "there")
    result = start(run, folder, data=shutil.copy(pairs["data"], tmp_path))
    assert_same_weights(result, unbroken, exact=True)
    assert (folder / "final-2" / "adapter_config.json").exists() and (folder / "checkpoint-1" / "notes.txt").exists()


def test_a_live_or_foreign_folder_is_refused(setup, tmp_path):
    start, _ = setup()
    job = start(Job, tmp_path / "live", before=at_call("common.run.TrainingRun.save", "a[1] == 2", "time.sleep(300)"))
    job.wait_for((tmp_path / "live" / "checkpoint-1").exists)
    assert "Another process is training" in start(refused, tmp_path / "live")
    job.kill()
    (tmp_path / "theirs" / "checkpoint-500").mkdir(parents=True)
    assert "not a run folder" in start(refused, tmp_path / "theirs")
    assert os.listdir(tmp_path / "theirs") == ["checkpoint-500"]


@pytest.mark.parametrize("name", [*RECIPES, "coder_sft-zero3", "zero_lora-stage0"])
def test_a_gradient_that_is_not_finite_stops_the_run(name, setup, tmp_path):
    start, unbroken = setup(name)
    # The loss stays finite; only the gradient of step 3 does not.
    poison = (
        "import torch; backward = torch.Tensor.backward; torch.Tensor.backward = lambda x, **k: backward(x * "
        "torch.nan, **k)"
    )
    check = (
        "import gc, torch; weights = [w for w in gc.get_objects() if isinstance(w, torch.nn.Parameter)]; "
        "parts = [getattr(w, 'ds_tensor', getattr(w, '_local_tensor', w)) for w in weights]; "
        "assert all(part.isfinite().all() for part in parts if part.is_cpu and part.untyped_storage().size())"
    )
    hooks = (
        at_call("common.run.TrainingRun.start_step", "a[1] == 3", poison),
        at_call("common.stop.fail", "True", check),
    )
    message = start(refused, tmp_path, before="\n".join(f"exec({hook!r}, {{}})" for hook in hooks))
    assert "gradient norm of step 3" in message and "train.jsonl, line " in message and "--rewind_to 2" in message
    assert not (tmp_path / "checkpoint-3").exists()
    assert_identical(start(run, tmp_path), unbroken)


def test_a_loss_that_is_not_finite_stops_the_run(setup, model_of, tmp_path):
    model = shutil.copytree(model_of(), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.norm.weight"][0] = float("inf")
    save_file(tensors, model / "model.safetensors")
    assert "The loss of step 1 is nan" in setup()[0](refused, tmp_path / "run", model=model)
    assert not list((tmp_path / "run").glob("checkpoint-*"))


def test_fp16_counts_the_steps_that_it_skips(setup, tmp_path):
    too_large = at_call("common.run.TrainingRun.start_step", "a[1] == 1", "a[0].state.engine.scaler.value = 2.0**40")
    result = setup("lit_lora_pretrain-fp16")[0](run, tmp_path, before=too_large)
    assert result.series("train/skipped_steps") == [1, 2, 3, 4, 5] and len(set(result.series("eval/loss"))) == 1


def test_running_out_of_memory_says_how_to_resume(setup, tmp_path):
    greedy = at_call("common.run.TrainingRun.start_step", "True", "import torch; torch.empty(2**60, dtype=torch.uint8)")
    assert "resumes from its last checkpoint, with smaller micro-batches" in setup()[0](
        refused, tmp_path, before=greedy
    )


def test_wandb_goes_on_in_the_same_run_and_no_secret_is_written(setup, tmp_path):
    flags = {
        "report_to": "wandb",
        "hub_token": "hf_hush",
        "env": {"WANDB_API_KEY": "hush" * 10, "WANDB_ERROR_REPORTING": "false"},
    }
    start, _ = setup()
    start(run, tmp_path, stop_after_steps=2, **flags)
    start(Job, tmp_path, before=at_call("common.run.TrainingRun.save", "a[1] == 4", KILL), **flags).wait(
        -signal.SIGKILL
    )
    result = start(run, tmp_path, **flags)
    logs = list((tmp_path / "wandb").glob("offline-run-*/*.wandb"))
    assert {path.name for path in logs} == {f"run-{json.loads((tmp_path / 'run.json').read_text())['id']}.wandb"}
    assert sum(path.read_bytes().count(b"train/grad_norm") for path in logs) >= STEPS
    assert "hush" not in result.output
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hush" in path.read_bytes()]


def test_a_newer_format_is_refused(setup, tmp_path):
    start, _ = setup()
    manifest = start(run, tmp_path, stop_after_steps=1).folder / "checkpoint-1" / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "format version 99" in start(refused, tmp_path) and manifest.exists()
