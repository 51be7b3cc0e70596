"""Tells whether a recipe has hooked a module, which a faster layer then must not skip or call on slices."""

from torch import nn

ENGINES = ("deepspeed", "torch.distributed")  # their hooks move weights, and read no activations


def is_hooked(module: nn.Module) -> bool:
    """Whether a recipe has put a hook, or a `forward` of its own, on this module."""
    if "forward" in vars(module):
        return True
    kinds = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    if not any(kinds):
        return False
    hooks = [getattr(hook, "func", hook) for kind in kinds for hook in kind.values()]
    return not all(str(getattr(hook, "__module__", "")).startswith(ENGINES) for hook in hooks)
