"""`profiled.py --recipe NAME [its flags]` runs a recipe, and prints where the time of its second step goes."""

import importlib
import sys
import time
from collections import defaultdict
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

KINDS = {
    "matrix products": ("aten::mm", "aten::addmm", "aten::bmm", "aten::_grouped_mm"),
    "attention": ("aten::_scaled_dot_product", "aten::_flash_attention", "aten::_efficient_attention", "torch_attn::"),
    "dequantising": ("bitsandbytes::",),
}


def show(profiler: Any, seconds: float) -> None:
    spent: dict[str, float] = defaultdict(float)
    for event in profiler.key_averages():
        if event.device_type == torch.profiler.DeviceType.CPU:  # on CUDA, each is credited with its kernels' time
            kind = next((kind for kind, names in KINDS.items() if event.key.startswith(names)), event.key)
            spent[kind] += (event.self_device_time_total or event.self_cpu_time_total * (not on_cuda())) / 1e6
    largest = sorted(spent.items(), key=lambda item: -item[1])[:8]
    print(f"profile:  a step takes {seconds:.2f} s")
    for name, part in [*largest, ("all else", seconds - sum(part for _, part in largest))]:
        print(f"profile:  {part / seconds:6.1%} {name}")


def on_cuda() -> bool:
    return torch.cuda.is_initialized()


def main() -> None:
    recipe = importlib.import_module(f"recipes.{sys.argv[2]}")
    del sys.argv[1:3]
    profiler = torch.profiler.profile()
    ends: list[float] = []

    def after_step(*_: Any) -> None:
        if on_cuda():
            torch.cuda.synchronize()
        if not ends:
            profiler.start()
        ends.append(time.perf_counter())
        if len(ends) == 2:
            profiler.stop()
            show(profiler, ends[1] - ends[0])
            sys.exit()

    register_optimizer_step_post_hook(after_step)
    recipe.cli()


if __name__ == "__main__":
    main()
