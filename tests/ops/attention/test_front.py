"""What the front does for every back end: checks, plans and the fallback."""

import gc
import logging
import math
import weakref

import pytest
import torch

from opbuild.errors import InputError, UnsupportedError
from opbuild.ops.attention import Attention, reference
from opbuild.ops.attention.reference import ReferenceKernels
from tests.ops.attention.cases import check_against_float64, make_call, random_call


class Recording(ReferenceKernels):
    def __init__(self):
        self.problems, self.kernels = [], weakref.WeakSet()

    def plan(self, problem):
        kernel = super().plan(problem)
        self.problems.append(problem)
        self.kernels.add(kernel.run)
        return kernel


class Declining:
    def plan(self, problem):
        return None


def zeros(*size, **options):
    return torch.zeros(size, **options)


GOOD = {"q": zeros(2, 4, 3, 8), "k": zeros(2, 2, 5, 8), "v": zeros(2, 2, 5, 8)}
BAD = {
    "q must be a tensor": {"q": None},
    "k must be a tensor": {"k": [[1.0]]},
    "mask must be a tensor": {"mask": True},
    "dense tensor": {"mask": zeros(3, 5).to_sparse()},
    "causal must be True or False": {"causal": "yes"},
    "scale must be a number": {"scale": [0.5]},
    "not Tensor": {"scale": torch.tensor(0.5)},
    "scale must be finite": {"scale": math.nan},
    "unflatten": {"q": zeros(2, 3, 32)},
    "batch sizes": {"v": zeros(3, 2, 5, 8)},
    "same head size": {"k": zeros(2, 2, 5, 16)},
    "same length": {"v": zeros(2, 2, 6, 8)},
    "same number of heads": {"v": zeros(2, 4, 5, 8)},
    "multiple": {"q": zeros(2, 3, 3, 8)},
    "one dtype": {"v": zeros(2, 2, 5, 8, dtype=torch.float16)},
    "it is torch.float64": {name: t.double() for name, t in GOOD.items()},
    "one device": {"k": zeros(2, 2, 5, 8, device="meta")},
    "mask.bool": {"mask": zeros(3, 5, dtype=torch.int64)},
    "mask is on meta": {"mask": zeros(3, 5, device="meta")},
    "does not broadcast": {"mask": zeros(2, 5)},
    r"\[1, 2, 4, 3, 5\]": {"mask": zeros(1, 2, 4, 3, 5)},
}


@pytest.mark.parametrize("words", BAD)
def test_bad_input_is_refused_by_name_even_after_a_good_call(words):
    op = Attention("test", ReferenceKernels())
    op.attention(**GOOD)
    with pytest.raises(InputError, match=words):
        op.attention(**GOOD | BAD[words])


def test_a_head_over_512_is_refused():
    with pytest.raises(UnsupportedError, match="up to 512"):
        Attention("test", ReferenceKernels()).attention(*make_call(head_dim=513))


def test_tensors_of_another_device_never_reach_the_kernels():
    with pytest.raises(InputError, match="loaded for cuda tensors, and these are on cpu"):
        Attention("test", ReferenceKernels(), "cuda").attention(**GOOD)


def test_meta_tensors_give_a_meta_result():
    out = Attention("test", Declining(), "cuda").attention(*(t.to("meta") for t in GOOD.values()))
    assert (out.shape, out.device.type) == ((2, 4, 3, 8), "meta")


def test_a_signature_is_planned_once():
    kernels = Recording()
    op = Attention("test", kernels)
    for seed in range(3):
        op.attention(*make_call(seed=seed))
        op.attention(*make_call(seed=seed, causal=True))
    assert [problem.causal for problem in kernels.problems] == [False, True]


def test_plans_are_bounded_and_hold_no_tensor():
    kernels = Recording()
    op = Attention("test", kernels)
    q, cache = zeros(1, 1, 1, 1), zeros(1, 1, 1100, 1)
    for length in range(1, 1100):
        op.attention(q, cache[:, :, :length], cache[:, :, :length])
    gone = weakref.ref(q)
    del q
    gc.collect()
    assert gone() is None
    assert len(kernels.kernels) <= 1024


def test_a_back_end_sees_stride_zero_for_what_is_broadcast():
    kernels = Recording()
    Attention("test", kernels).attention(
        zeros(2, 4, 1, 8), zeros(1, 2, 5, 8), zeros(2, 2, 5, 1), zeros(4, 1, 5)
    )
    (problem,) = kernels.problems
    assert problem.q_strides == (32, 8, 0, 1)
    assert problem.k_strides == (0, 40, 8, 1)
    assert problem.mask_strides == (0, 5, 0, 1)


def test_a_call_that_no_kernel_takes_uses_the_reference_and_says_so_once(caplog):
    op = Attention("test", Declining())
    with caplog.at_level(logging.WARNING, "opbuild"):
        for call in (make_call(), make_call(head_dim=8)):
            check_against_float64(op.attention(*call), call)
            assert op.kernel_name(*call) == "reference"
    assert ["PyTorch reference" in message for message in caplog.messages] == [True]


def test_the_reference_matches_float64_in_slices_of_queries(monkeypatch):
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 3000)
    op = Attention("test", ReferenceKernels())
    for seed in range(40):
        call = random_call(seed, longest=90, head_dims=(1, 8, 33))
        check_against_float64(op.attention(*call), call)


def test_the_registered_op_describes_its_result_truly():
    op = Attention("test", ReferenceKernels())
    arguments = (*make_call(mask="bool", value_dim=8), op.backend)
    checks = ("test_schema", "test_faketensor")
    results = torch.library.opcheck(torch.ops.opbuild.attention, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}
