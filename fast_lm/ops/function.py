"""The base of our autograd functions."""

import torch


class Function(torch.autograd.Function):
    """Skips the Python wrapper of `apply`, which serves only functorch and costs host time in every call."""

    apply = vars(torch._C._FunctionBase)["apply"]
