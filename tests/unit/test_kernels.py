"""A kernel runs only after it has won its trial."""

import time

import pytest
import torch

from fast_lm.ops.kernels import Kernel


@pytest.fixture
def doubling(monkeypatch):
    """Returns a function that makes a kernel from a fused function, and the list of the rows that it was given."""
    monkeypatch.setattr(Kernel, "device_type", "cpu")
    monkeypatch.setattr(Kernel, "all", [])
    monkeypatch.setattr("fast_lm.ops.fallbacks.taken", [])

    def make(fused):
        def double(x):
            return 2 * x

        kernel, calls = Kernel(double), []
        kernel.fused = lambda x: calls.append(len(x)) or fused(x)
        return kernel, calls

    return make


@pytest.mark.parametrize(
    ("fused", "notice"),
    [
        (lambda x: 2.01 * x, "differs"),
        (lambda x: x * torch.nan, "differs"),
        (lambda x: x.no_such_method(), "fails (AttributeError"),
        (lambda x: time.sleep(0.05) or x + x, "takes"),
    ],
)
def test_a_kernel_that_fails_differs_or_loses_is_dropped_with_one_notice(fused, notice, doubling, capsys):
    kernel, calls = doubling(fused)
    zeros = torch.zeros(4, 3)  # as a new adapter is, and on which a wrong factor is right
    assert torch.equal(kernel(zeros), zeros)
    calls.clear()
    assert torch.equal(kernel(zeros + 1), zeros + 2) and not calls
    assert capsys.readouterr().out.count(f"the kernel {notice}") == 1


def test_a_good_kernel_is_tried_once_and_can_be_turned_off(doubling, monkeypatch):
    monkeypatch.setattr("fast_lm.ops.kernels.NOISE_SECONDS", 60)
    kernel, calls = doubling(lambda x: x + x)
    state = torch.get_rng_state()
    kernel(torch.ones(4, 3))
    assert torch.equal(state, torch.get_rng_state())  # or a trial would change dropout's draws
    calls.clear()
    kernel(torch.ones(4, 3))
    monkeypatch.setattr(Kernel, "enabled", False)
    kernel(torch.ones(4, 3))
    assert calls == [4]


def test_a_trial_takes_a_slice_and_a_lack_of_memory_is_no_fault_of_the_kernel(doubling, monkeypatch):
    def fused(x):
        if len(calls) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x + x

    monkeypatch.setattr("fast_lm.ops.kernels.NOISE_SECONDS", 60)
    kernel, calls = doubling(fused)
    kernel(torch.ones(1, 1).expand(2**13, 2**12))
    assert calls[:2] == [2**12, 2**6] and calls[-1] == 2**13
