"""Has vLLM's CUDA wheel generate on a CPU: `python vllm_generate.py REQUEST.json ANSWERS.json`.

The wheel lacks the C++ operations of vLLM's CPU platform, so those that these tests need are written here in plain
torch. Its Triton kernels run in Triton's interpreter. The scheduler, loaders, model classes, LoRA, speculators and
rejection sampler are vLLM's own. An error "'_C' object has no attribute NAME" asks for one more stand-in.
"""

import json
import os
import sys
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F


def stand_in(function):
    setattr(torch.ops._moe_C if function.__name__.startswith("moe_") else torch.ops._C, function.__name__, function)
    return function


# ---- attention


@stand_in
def init_cpu_memory_env(nodes):
    """Binds no memory to a NUMA node."""


@stand_in
def get_scheduler_metadata(*_):
    """Divides no work among threads."""


@stand_in
def rms_norm(output, x, weight, epsilon):
    if weight.dim() == 2:  # DSpark has a row for each layer
        weight = weight.view(len(weight), *[1] * (x.dim() - 2), -1)
    output[:] = F.rms_norm(x.float(), x.shape[-1:], eps=epsilon) * weight


@stand_in
def rotary_embedding(positions, query, key, head_size, table, in_halves):
    assert in_halves
    cos, sin = table[positions.flatten(), None].float().chunk(2, dim=-1)
    for tensor in (query, key):
        if tensor is not None:
            x, y = tensor.view(len(cos), -1, head_size)[..., : table.shape[1]].chunk(2, dim=-1)
            x[:], y[:] = x * cos - y * sin, y * cos + x * sin


@stand_in
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_):
    """A cache is [blocks, heads, block length, size]. A negative slot is padding."""
    real, length = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[real] // length, :, slots[real] % length] = new[real]


@stand_in
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, starts, lengths, scale, causal, *more):
    alibi, window, tables, soft_cap, _, sinks, causal_by_request = more[:7]
    assert alibi is sinks is causal_by_request is None and window < 0 and not soft_cap
    for (first, stop), length, table in zip(pairwise(starts.tolist()), lengths.tolist(), tables, strict=False):
        blocks = table[: -(-length // key_cache.shape[2])].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        distance = torch.arange(length - (stop - first), length)[:, None] - torch.arange(length)
        seen = (distance >= 0) | (not causal)
        inputs = (x[None].float() for x in (query[first:stop].transpose(0, 1), keys, values))
        attended = F.scaled_dot_product_attention(*inputs, seen, scale=scale, enable_gqa=True)
        output[first:stop] = attended[0].transpose(0, 1)


# ---- block FP8. A GPU would round the activations too.


def allow_block_fp8():
    from vllm.model_executor.kernels.linear.fp8.cpu import CPUFp8BlockLinearKernel
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    Fp8Config.get_supported_act_dtypes = classmethod(lambda _: [torch.bfloat16, torch.float32])
    CPUFp8BlockLinearKernel.is_supported = classmethod(lambda *_: (True, None))

    @stand_in
    def convert_weight_packed(weight):
        return weight.data

    @stand_in
    def fp8_scaled_mm_cpu(x, weight, scales, block, bias, dtype, _):
        scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return F.linear(x.float(), weight.float() * scales[: len(weight), : weight.shape[1]], bias).to(dtype)


# ---- experts. vLLM's CPU layers take no adapters on them, so its GPU layers run.


@stand_in
def silu_and_mul(output, x):
    gate, up = x.chunk(2, dim=-1)
    output[:] = F.silu(gate) * up


@stand_in
def moe_sum(x, output, *_):
    output[:] = x.sum(1)


def sort_into_blocks(choices, block, order, experts, total):
    """Lists the places of the `choices` by expert, in whole blocks. A place past the last is padding."""
    order[:], experts[:], end = len(choices), -1, 0
    for expert in choices[choices >= 0].unique().tolist():
        places = (choices == expert).nonzero()[:, 0]
        blocks = -(-len(places) // block)
        order[end : end + len(places)] = places
        experts[end // block : end // block + blocks] = expert
        end += blocks * block
    total.fill_(end)


@stand_in
def moe_align_block_size(choices, _count, block, order, experts, total, *_):
    sort_into_blocks(choices.flatten(), block, order, experts, total)


@stand_in
def moe_lora_align_block_size(choices, adapter_of, _count, block, slots, _n, _m, order, experts, totals, *_):
    for slot in range(slots):
        own = choices.where(adapter_of[: len(choices), None] == slot, -1).flatten()
        sort_into_blocks(own, block, order.view(slots, -1)[slot], experts.view(slots, -1)[slot], totals[slot])


def use_gpu_experts():
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.get_punica_wrapper = classmethod(lambda _: "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU")
    TritonExperts._supports_current_device = staticmethod(lambda: True)
    torch.accelerator.current_device_index = lambda: 0


def answer(model, chats, max_tokens, adapter=None, template=None, **options):
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    config = json.loads((Path(model) / "config.json").read_text())
    if "quantization_config" in config:
        allow_block_fp8()
    if "moe" in config["model_type"]:
        use_gpu_experts()
    llm = LLM(
        model,
        enforce_eager=True,
        enable_lora=bool(adapter),
        kv_cache_memory_bytes=2**28,  # with a given size, it skips its profiling run
        max_model_len=256,
        max_num_seqs=8,
        max_num_batched_tokens=512,
        disable_log_stats=False,
        **{"dtype": "float32"} | options,
    )
    sampling = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0)
    lora = LoRARequest("tuned", 1, adapter) if adapter else None
    made = llm.chat(chats, sampling, lora_request=lora, chat_template=template and Path(template).read_text())
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return {
        "prompts": [request.prompt_token_ids for request in made],
        "tokens": [list(request.outputs[0].token_ids) for request in made],
        "logprobs": [[p.logprob for step in request.outputs[0].logprobs for p in step.values()] for request in made],
        "passes": counts.get("vllm:spec_decode_num_drafts"),
    }


if __name__ == "__main__":
    # The engine stays in this process, where the stand-ins are.
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    Path(sys.argv[2]).write_text(json.dumps(answer(**json.loads(Path(sys.argv[1]).read_text()))))
