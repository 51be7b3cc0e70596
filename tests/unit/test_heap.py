import platform
import subprocess
import sys

import pytest

from tests.harness import ROOT

# In a process of its own, because the heap's settings and its peak last as long as the process.
LEAVE_HOLES = """
import sys, psutil, torch
from fast_lm.ops import heap

heap.reuse_freed_tensors()
weights, state = torch.ones(2**27), torch.ones(2048, 576, dtype=torch.bfloat16)
heap.release_holes(state)
tensors = [torch.ones(2**20, dtype=torch.uint8) for _ in range(2 * int(sys.argv[1]))]
del tensors[::2]
before = psutil.Process().memory_info().rss
heap.release_holes(state)
print((before - psutil.Process().memory_info().rss) / 2**20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is tuned")
@pytest.mark.parametrize(("hole_mib", "released_mib"), [(50, 0), (300, 300)])
def test_holes_go_back_only_when_they_raise_the_peak(hole_mib, released_mib):
    output = subprocess.check_output([sys.executable, "-c", LEAVE_HOLES, str(hole_mib)], cwd=ROOT, text=True)
    assert float(output) == pytest.approx(released_mib, abs=15)
