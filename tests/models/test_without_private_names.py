"""A torch that has dropped a private name gives the stock result, and opbuild says what it lost."""

import subprocess
import sys

from tests import ROOT

PROGRAM = """
import copy, importlib, logging, types
import torch
import torch._dynamo
import opbuild
from opbuild import _torch
from opbuild.models import GraphedUNet, families
from opbuild.models.fused import forward
from tests.models.families import toy
from tests.models.replaying import ReplayingAccelerator

logging.basicConfig()
families.FAMILIES.append(toy.FAMILY)
opbuild.set_accelerator(accelerator := ReplayingAccelerator())
observed = forward._observed
forward._observed = lambda: not accelerator.is_capturing() and observed()
stock, x = toy.Toy(), torch.randn(2, 32)

@torch.no_grad()
def check(title):
    ours, wrapper = opbuild.optimize(copy.deepcopy(stock)), GraphedUNet(copy.deepcopy(stock))
    for model in (ours, wrapper) * 3:
        torch.testing.assert_close(model(x), stock(x), rtol=1e-4, atol=1e-4)
    report = opbuild.optimization_report(ours)
    print(title, wrapper.graph_stats["forward"].replays, repr(str(report)))

def without(*names):
    # torch itself still needs them, so they are gone only while opbuild looks.
    kept = {name: vars(torch._C).pop(name) for name in names}
    importlib.reload(_torch)
    vars(torch._C).update(kept)

del torch._dynamo.eval_frame.skip_code
without("_is_any_autocast_enabled", "_get_cudnn_benchmark", "_get_fp32_precision_getter")
check("getters")
torch.Tensor._version = None
del _torch.version_of
check("version")
without("_len_torch_dispatch_stack")
check("modes")
"""


def test_optimize_and_the_wrappers_fall_back_and_say_so():
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    getters, version, modes = done.stdout.splitlines()
    assert getters.startswith("getters 1") and "1 replays" in getters
    assert version.startswith("version 0") and "Tensor._version" in version
    assert modes.startswith("modes 0") and "this torch cannot say" in modes
    assert "Do not torch.compile a wrapper" in done.stderr
