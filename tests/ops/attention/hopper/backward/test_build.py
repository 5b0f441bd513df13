"""What NVRTC makes of the backward's kernels, and how they are launched. No GPU is needed."""

import re
from itertools import product

import pytest
import torch

from opbuild.builders.cuda._hopper_attention_backward import HopperAttentionBackwardBuilder
from opbuild.ops.attention.hopper.backward import HopperBackwardKernels
from opbuild.ops.attention.hopper.backward.rules import tiling_for
from opbuild.ops.attention.hopper.backward.tiling import Features, variant
from opbuild.ops.attention.protocol import BackwardTensors, Extras
from opbuild.ops.gpu import HOPPER, Gpu
from tests.cuda.fake_driver import recording
from tests.ops.attention.hopper.backward.problems import MULTIPROCESSORS, request
from tests.ops.attention.hopper.sass import disassemble, overwritten_operands

pytestmark = pytest.mark.usefixtures("nvrtc")

# The widest head of each tiling: narrower ones take less shared memory, and fewer registers.
WIDEST = (64, 96, 128, 256)
FEATURES = {
    "causal": Features(banded=True),
    "owned": Features(owned=True),
    "softcap": Features(banded=True, packed=True, softcap=True),
    "dropout": Features(bf16=False, mask=2, dropout=True),
}
VARIANTS = [*product(WIDEST, ("causal", "owned")), (64, "dropout"), (128, "softcap")]


@pytest.mark.parametrize(("width", "features"), VARIANTS)
def test_wgmmas_are_asynchronous_and_operands_stay_in_registers(width, features):
    macros = variant(tiling_for(width), FEATURES[features])
    (cubin,) = HopperAttentionBackwardBuilder().build(**macros).parent.glob("*.cubin")
    sass = disassemble(cubin)
    assert sass.count("USETMAXREG") == 3
    # When ptxas runs short of registers, it waits after every single wgmma.
    assert sass.count("WARPGROUP.ARRIVE") * 3 < sass.count("HGMMA")
    assert len(re.findall(r"\bSTL\b", sass)) <= 8
    assert not overwritten_operands(sass)


@pytest.mark.parametrize(
    ("backward", "stages"),
    [
        (request(66, 12, 197, 197, 64), ["prepare", "backward"]),
        (request(2, 8, 4096, 77, 64), ["prepare", "backward", "finish"]),
        (request(1, 8, 4096, 4096, 128, causal=True), ["prepare", "backward", "finish"]),
    ],
    ids=["many short heads", "few keys", "long"],
)
def test_the_last_pass_runs_only_where_something_is_left_in_fp32(backward, stages):
    kernels = HopperBackwardKernels(
        HopperAttentionBackwardBuilder().kernels, lambda _: Gpu(HOPPER, MULTIPROCESSORS)
    )
    x = torch.empty(8, dtype=torch.bfloat16)
    with recording() as launches:
        kernels.plan_backward(backward).run(
            BackwardTensors(x, x, x, None, x, Extras(x), x, None, x, x, x, None, None)
        )
    assert [re.search("([a-z]+)_kernel", launch.name)[1] for launch in launches] == stages
    assert launches[1].grid[0] <= MULTIPROCESSORS
