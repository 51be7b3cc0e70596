"""What the cost model charges for an operation on each card."""

from collections import Counter
from typing import NamedTuple


class Prices(NamedTuple):
    """The rates that good library kernels reach, each in a second."""

    name: str
    bytes: float
    flops: float  # of half-precision products
    attention_flops: float
    fp32_flops: float
    link_bytes: float  # to and from the host


PRICES = {
    (9, 0): Prices("H100", 2.6e12, 600e12, 250e12, 45e12, 45e9),
    (8, 0): Prices("A100", 1.6e12, 250e12, 170e12, 17e12, 22e9),
    (8, 9): Prices("RTX 4090", 0.9e12, 150e12, 120e12, 50e12, 22e9),
}
H100 = PRICES[9, 0]
OUR_SHARE = {"bytes": 0.7, "flops": 0.5}  # of those rates, for our own kernels, which no GPU has tuned
EXCHANGE_BYTES = 200e9  # between ranks, over NVLink


def milliseconds(kind: str, work: Counter[str], prices: Prices = H100, own_share: bool = False) -> float:
    """Returns the time of one kind of work: that of its bytes or of its FLOPs, whichever is longer."""
    if kind.startswith("copies"):
        return 1e3 * work["bytes"] / (EXCHANGE_BYTES if kind == "copies between ranks" else prices.link_bytes)
    flops = {"attention": prices.attention_flops, "fp32 products": prices.fp32_flops}.get(kind, prices.flops)
    share = OUR_SHARE if own_share and kind.startswith("our ") else {"bytes": 1, "flops": 1}
    return 1e3 * max(work["bytes"] / (prices.bytes * share["bytes"]), work["flops"] / (flops * share["flops"]))
