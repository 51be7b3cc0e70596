"""What the cost model charges for an operation. The cards' rates are those of the planner."""

from collections import Counter

from fast_lm.plan.gpus import GPUS, OUR_SHARE, Gpu

H100 = GPUS[0]
YARDSTICK_MS = 29.5  # `host_time.plain_torch` on the host that is priced, an AMD EPYC with AVX2


def milliseconds(kind: str, work: Counter[str], gpu: Gpu = H100, own_share: bool = False) -> float:
    """Returns the time of one kind of work: that of its bytes or of its FLOPs, whichever is longer."""
    if kind.startswith("copies"):
        return 1e3 * work["bytes"] / (gpu.exchange_bytes if kind == "copies between ranks" else gpu.host_bytes)
    flops = {"attention": gpu.attention_flops, "fp32 products": gpu.fp32_flops}.get(kind, gpu.flops)
    share = OUR_SHARE if own_share and kind.startswith("our ") else {"bytes": 1, "flops": 1}
    return 1e3 * max(work["bytes"] / (gpu.bytes * share["bytes"]), work["flops"] / (flops * share["flops"]))
