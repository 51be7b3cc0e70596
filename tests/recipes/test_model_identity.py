"""A model is known by all its bytes, so no cache serves another's weights."""

import hashlib
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from common import hub
from common.origin import ModelSource
from common.run.migrate import sampled_fingerprint
from tests.harness import command, refused, run
from tests.reference import chat_rows, mean_loss, stock_model

CHANGED = "model.layers.0.self_attn.o_proj.weight"


@pytest.fixture(scope="module")
def alike(model_of, tmp_path_factory):
    """Two models with files of over 64 MiB, which differ only between the samples that 8ebc158 took."""
    folders = [shutil.copytree(model_of(), tmp_path_factory.mktemp("large") / "model") for _ in range(2)]
    tensors = load_file(folders[0] / "model.safetensors") | {"a_unused": torch.zeros(17_000_000)}
    save_file(tensors, folders[0] / "model.safetensors")
    save_file(tensors | {CHANGED: -3 * tensors[CHANGED]}, folders[1] / "model.safetensors")
    assert sampled_fingerprint(ModelSource(str(folders[0]))) == sampled_fingerprint(ModelSource(str(folders[1])))
    return folders


def test_the_quantised_cache_never_serves_another_model(alike, pairs, tmp_path):
    for number, folder in enumerate(alike):
        flags = {"output_dir": tmp_path / str(number), "cache_dir": tmp_path / "cache", "max_steps": 1}
        result = run("qlora_moe", model=folder, **pairs, **flags)
        expected = mean_loss(stock_model(folder, 4), chat_rows(pairs["eval_data"])).item()
        assert result.series("eval/loss")[0] == pytest.approx(expected, rel=1e-5)


def test_a_run_with_a_sampled_fingerprint_resumes_without_its_old_cache(alike, pairs, tmp_path):
    flags = {"cache_dir": tmp_path / "cache", "max_steps": 3, **pairs}
    unbroken = run("qlora_moe", model=alike[0], output_dir=tmp_path / "unbroken", **flags)
    run("qlora_moe", model=alike[1], output_dir=tmp_path / "other", **flags)
    run("qlora_moe", model=alike[0], output_dir=tmp_path / "run", stop_after_steps=1, **flags)
    # As 8ebc158 could leave it: the other model's weights, under the fingerprint that both have.
    old, quantized = sampled_fingerprint(ModelSource(str(alike[0]))), tmp_path / "cache" / "quantized"
    shutil.rmtree(quantized / f"v1-{hub.model_fingerprint(ModelSource(str(alike[0])))}")
    next(quantized.iterdir()).rename(quantized / f"v1-{old}")
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    record["identity"]["model (fingerprint)"] = old
    record["fingerprint_may_be_sampled"] = True
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))

    command("eval", tmp_path / "run", "--data", pairs["eval_data"], "--max_samples", 1)
    result = run("qlora_moe", model=alike[0], output_dir=tmp_path / "run", stop_after_steps=2, **flags)
    assert result.series("train/loss") == unbroken.series("train/loss")[:2]
    assert "model (fingerprint)" in refused("qlora_moe", model=alike[1], output_dir=tmp_path / "run", **flags)


def test_a_file_is_hashed_once_and_a_hub_file_never(alike, tmp_path, monkeypatch):
    folder, hashed, file_digest = shutil.copytree(alike[0], tmp_path / "model"), [], hashlib.file_digest
    monkeypatch.setattr(hub, "SETTLED_SECONDS", 0)
    monkeypatch.setattr(hashlib, "file_digest", lambda *args: hashed.append(1) or file_digest(*args))
    first = hub.model_fingerprint(ModelSource(str(folder)), tmp_path)
    assert hub.model_fingerprint(ModelSource(str(folder)), tmp_path) == first and len(hashed) == 1

    weights = folder / "model.safetensors"
    times = weights.stat()
    shutil.copyfile(alike[1] / "model.safetensors", weights)
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))  # as `cp -p` does
    second = hub.model_fingerprint(ModelSource(str(folder)), tmp_path)
    assert second != first and len(hashed) == 2

    (tmp_path / "blobs").mkdir()
    weights.symlink_to(weights.rename(tmp_path / "blobs" / hashlib.sha256(weights.read_bytes()).hexdigest()))
    assert hub.model_fingerprint(ModelSource(str(folder)), tmp_path) == second and len(hashed) == 2
