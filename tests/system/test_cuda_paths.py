"""The CUDA code without a GPU. Each test needs a fresh process, since torch and Triton choose their mode at import."""

import json
import os
import subprocess
import sys

import pytest

from tests.harness import ROOT, run
from tests.resumable import RECIPES


def python(*words, **environment):
    done = subprocess.run(
        [sys.executable, *words], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def test_every_recipe_runs_on_fake_cuda_tensors():
    assert set(python("-m", "tests.cuda_paths", "branches").split()) >= set(RECIPES)  # it checks each one's trace


def test_kernels_compile_without_spills(tmp_path):
    python("-m", "tests.cuda_paths", "compiling", TRITON_CACHE_DIR=str(tmp_path))


def test_the_plan_covers_the_traced_peak_and_offloads_are_copies():
    python("-m", "tests.cuda_paths", "memory")


def test_the_planners_time_and_memory_agree_with_the_trace(tmp_path):
    cases = ["qwen_4k", "qwen_4k_sm80", "dense", "llama_80gb", "llama_24gb"]
    python("-m", "benchmarks.gpu_model", *cases, "--json", tmp_path / "a")
    costs = json.loads((tmp_path / "a").read_text())
    for name, case in costs.items():
        assert case["planned_ms"] == pytest.approx(case["step_ms"], rel=0.25), name
        assert 1 <= case["plan_over_trace"] <= 1.15, name
    assert costs["qwen_4k"]["step_ms"] < costs["qwen_4k_sm80"]["step_ms"]
    # No honest count is below the base products: 2 passes x 2 flops x 7.5 billion weights x 8,192 tokens.
    assert costs["dense"]["ms"] > 1e3 * 4 * 7.5e9 * 8192 / 600e12


@pytest.mark.parametrize("gib", [80, 141])
def test_deepseek_v3_plans_a_margin(gib, shared, tmp_path):
    (tmp_path / "config.json").write_bytes((shared / "configs" / "DeepSeek-V3.json").read_bytes())
    plan = run(
        "qlora_moe", "--dry_run", model=tmp_path, plan_gpus=8, gpu_memory_gb=gib, output_dir=tmp_path / "run"
    ).plan
    assert plan["peak_bytes_per_rank"] <= 0.92 * gib * 2**30
    assert plan["fullest_micro_batch"] >= 2048
    assert plan["chosen"]["ep_size"] == 8 if gib == 80 else plan["chosen"]["ep_size"] >= 4


def test_gpu_check_runs_its_steps_on_the_cpu(tmp_path):
    python("-m", "benchmarks.gpu_check", "--output_dir", tmp_path, DEVICE="cpu")
    report = (tmp_path / "report.txt").read_text()
    assert report.count("PASSED") == 6 and "FAILED" not in report and report.count("trl_sft, padded") == 2, report
    assert report.count("estimated for the H100") == 3 and "offloaded: " in report
    assert [line.count("|") for line in report.partition("## Figures")[2].split("\n") if line] == [8] * 7
