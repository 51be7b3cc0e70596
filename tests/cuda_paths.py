"""Traces each recipe on fake CUDA tensors, and compiles the kernels that the traces start. Run it as a script."""

from benchmarks.gpu_model import estimate
from benchmarks.micro_batch import LONG_CASES
from benchmarks.models import GPT_OSS

import benchmarks.fake_cuda  # noqa: F401  # isort: skip

import itertools
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.fake_cuda.trace import trace_of
from benchmarks.micro_batch import CASES, Case, build
from benchmarks.models import DEEPSEEK, LLAMA, QWEN_MOE
from fast_lm.ops import triton_kernels

RECOMPUTED = {"gradient_checkpointing": True}
BALANCED = RECOMPUTED | {"lora_r": 4, "lora_dropout": 0.1, "router_aux_loss_coef": 0.1}
RECIPES = [
    Case("qlora_moe", QWEN_MOE, 4, 1024, BALANCED, shared_tokens=200),
    Case("qlora_moe", DEEPSEEK, 2, 1024, RECOMPUTED | {"ep_size": 8}, ranks=8),
    Case("coder_sft", QWEN_MOE, 2, 1024, {"gradient_checkpointing": True}),
    Case("coder_sft", LLAMA, 2, 1024, {"use_lora": True, "bits": 4}),
    Case("zero_lora", LLAMA, 2, 2048, {"lora_dim": 8}),
    Case("lit_lora_pretrain", LLAMA, 2, 2048),
    Case("eagle_draft", LLAMA, 2, 256, {"loss": "lk", "ttt_steps": 3}, shared_tokens=64),
]
POINTERS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.uint8: "u8"}
POINTERS |= {torch.int8: "i8", torch.int32: "i32", torch.int64: "i64"}
MOST_SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def branches():
    for case, gpu, dtype in itertools.product(RECIPES, ("T4", "A100 80GB", "H100"), ("bf16", "fp16")):
        case = replace(case, gpu=gpu, flags=case.flags | {"dtype": dtype})
        capability = case.capability
        print(case.recipe, case, flush=True)
        trace = trace_of(case, 7 if case.recipe == "eagle_draft" else 1)
        assert trace.launches and ("attention" in trace.kinds) == (capability >= (8, 0))
        loops_over_experts = capability < (8, 0) and case.model != LLAMA
        assert loops_over_experts or trace.waits == (case.ep_size > 1)
    plain = trace_of(replace(CASES["qwen_4k_sm80"], flags={"kernels": "torch"}), 1)
    assert not plain.launches and plain.waits >= 10


def compile_for(architecture, kernel, args, options):
    signature, constants, hints = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, args, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = {float: "fp32", int: "i32"}.get(type(value)) or f"*{POINTERS[value]}"
        if isinstance(value, torch.dtype) or (isinstance(value, int) and value % 16 == 0):  # as the JIT would find
            hints[index,] = [["tt.divisibility", 16]]
    source, target = ASTSource(kernel, signature, constants, hints), GPUTarget("cuda", architecture, 32)
    compiled = triton.compile(source, target=target, options=options)
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/kernel.ptx", "w") as file:
        print(compiled.asm["ptx"], file=file, flush=True)
        name = re.search(r"\.target (\w+)", compiled.asm["ptx"])[1]
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={name}", file.name, "-o", f"{folder}/kernel.o"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " 0 bytes spill stores" in report, (architecture, kernel, args, report)
    assert compiled.metadata.shared <= MOST_SHARED_BYTES[architecture], (architecture, kernel, args)


def compiling():
    cases = [
        CASES["qwen_4k_sm80"],
        replace(CASES["qwen_4k_sm80"], rows=8),
        replace(CASES["qwen_4k_sm80"], rows=1),
        CASES["dense"],
        replace(RECIPES[2], flags={"dtype": "fp16"}),
    ]
    launches = {repr(launch): launch for case in cases for launch in trace_of(case, 2).launches}
    written = {name for name, value in vars(triton_kernels).items() if isinstance(value, triton.JITFunction)}
    assert {kernel.__name__ for kernel, _, _ in launches.values()} == written - {
        "_final_logits",
        "_runs",
        "_tile_of_rows",
    }
    for architecture, launch in itertools.product(MOST_SHARED_BYTES, launches.values()):
        compile_for(architecture, *launch)


def memory():
    """The plan against the traced peak, with the kernels' trials; and the copies of what is offloaded."""
    for model, rows in ((GPT_OSS, 1), (LLAMA, 16), (QWEN_MOE, 16)):
        figures, _ = estimate(Case("qlora_moe", model, rows, 1024, RECOMPUTED))
        assert figures["peak_gigabytes"] <= figures["planned_gigabytes"], (model, figures)
    savers = {"offload_activations": True, "mlp_tiles": 8, "offload_weights": True}
    figures, kinds = estimate(case := replace(LONG_CASES["qwen_24gb"], flags=savers))
    assert 1 <= figures["plan_over_trace"] <= 1.15 and figures["waits"] == 0, figures
    block = sum(weight.numel() for weight in build(case, 1).model.parameters() if not weight.is_floating_point())
    inputs = case.length * 2048 * 2
    assert kinds["copies to the host"]["bytes"] == case.layers * inputs
    assert abs(kinds["copies to the device"]["bytes"] / (case.layers * (inputs + 2 * block)) - 1) < 0.02

    some = {"recompute_blocks": 3, "offload_blocks": 2, "keep_attention": True}
    kinds = trace_of(replace(case, flags=savers | some), 4).kinds
    assert kinds["attention"]["operations"] == 2 * 4  # one forward and one backward for each block
    kept = case.length * (4096 * 2 + 32 * 4)
    assert kinds["copies to the host"]["bytes"] == 3 * (inputs + kept)
    assert kinds["copies to the device"]["bytes"] == 3 * (inputs + kept) + 3 * block  # one block stays in between


if __name__ == "__main__":
    {"branches": branches, "compiling": compiling, "memory": memory}[sys.argv[1]]()
