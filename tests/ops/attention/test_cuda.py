"""The choice between Hopper's kernels and Triton's, with the reference standing in for both."""

import pytest
import torch

from opbuild.errors import NotPrebuiltError
from opbuild.ops.attention import Attention, Kernel
from opbuild.ops.attention.cuda import CudaKernels
from opbuild.ops.attention.reference import ReferenceKernels
from opbuild.ops.gpu import Gpu
from tests.ops.attention.cases import make_call
from tests.ops.attention.harness import check, make_case, random_case


class Strict(ReferenceKernels):
    """It takes only dense rows, and holds the tensors to the strides that it was told of."""

    def __init__(self, name, refuses=None):
        self.name, self.refuses = name, refuses

    def plan(self, problem):
        return self.wrap(problem, super().plan(problem), lambda tensors: tensors)

    plan_forward = plan

    def plan_backward(self, backward):
        return self.wrap(backward.problem, super().plan_backward(backward), lambda t: t[0])

    def wrap(self, p, kernel, tensors_of):
        if self.refuses in p.options:
            raise NotPrebuiltError("It is in no bundle.")
        told = (p.q_strides, p.k_strides, p.v_strides, p.mask_strides)
        assert [strides[3] for strides in told[:3]] == [1, 1, 1]
        assert p.mask_strides[3] <= 1

        def run(*arguments):
            for x, strides in zip(tensors_of(arguments), told, strict=False):
                steps = () if x is None else zip(x.shape, x.stride(), strides, strict=True)
                assert all(size == 1 or have == want for size, have, want in steps)
            kernel.run(*arguments)

        return Kernel(self.name, run)


def joined(capability=90, refuses=None):
    hopper, gpu = Strict("hopper", refuses), Gpu(capability, 132)
    return Attention("test", CudaKernels(hopper, Strict("triton"), lambda _: gpu, hopper))


def test_rows_that_are_not_dense_are_copied_forward_and_backward():
    names = set()
    for seed in range(25):
        case = random_case(
            seed, options=("layouts", "packed", "mask"), chance=0.7, longest=30, head_dims=(1, 8)
        )
        names.update(check(joined(), case)[0])
    assert names == {"hopper", "hopper_copied"}


def test_a_permuted_bias_is_copied_without_its_repeats():
    case = make_case(mask="additive", mask_shape=(2, 37, 53), mask_grad=True)
    case.mask.set_(case.mask.permute(1, 2, 0).contiguous().permute(2, 0, 1))
    assert check(joined(), case)[0] == ["hopper_copied"] * 2


def test_a_variant_that_cannot_be_built_leaves_the_others_to_hopper():
    op = joined(refuses="window")
    assert op.kernel_name(*make_call(), window=(3, 0)) == "triton"
    assert op.kernel_name(*make_call()) == "hopper"


@pytest.mark.parametrize(("capability", "trails"), [(80, True), (90, False)])
def test_only_long_wide_heads_without_hopper_trail_sdpa(capability, trails):
    kernels, x = joined(capability).kernels, torch.empty(1, 1, 512, 128, dtype=torch.bfloat16)
    assert kernels.trails_sdpa(x, x, None) == trails
    assert not kernels.trails_sdpa(x[..., :64], x[..., :64], None)
