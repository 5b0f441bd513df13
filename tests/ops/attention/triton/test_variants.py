"""Attention's Triton variants compile with no GPU, and a bundle's cover every call."""

import dataclasses
import itertools
import logging
from types import SimpleNamespace

import pytest
import torch

from opbuild.builders.cuda._triton_attention import TritonAttentionBuilder
from opbuild.builders.cuda.attention import AttentionBuilder
from opbuild.errors import CompileError, NotPrebuiltError, ToolchainError
from opbuild.ops.attention import Attention, Kernel
from opbuild.ops.attention.checks import describe
from opbuild.ops.attention.cuda import CudaKernels
from opbuild.ops.attention.protocol import Backward
from opbuild.ops.attention.triton.choice import backward_candidates, bundled, candidates
from opbuild.ops.attention.triton.dispatch import TritonKernels
from opbuild.ops.gpu import Gpu
from tests.ops.attention.cases import make_call, random_call

# What one program may have. sm_86 and sm_89 run sm_80's code, and have less than it.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
IDLE = SimpleNamespace(prepare=lambda *_, **__: SimpleNamespace(unchecked=None))


def triton_kernels(capability, attend=lambda capability, variant: IDLE):
    return TritonKernels(attend, lambda _: Gpu(capability, 132))


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 80, "dtype": torch.float16},
        {"head_dim": 128, "dtype": torch.bfloat16, "mask": "additive"},
        {"head_dim": 256, "dtype": torch.float16, "mask": "bool", "q_len": 1},
        {"head_dim": 512, "dtype": torch.bfloat16},
        {"head_dim": 511, "dtype": torch.float32},
    ],
    ids=str,
)
def test_the_hungriest_variants_compile_and_fit_shared_memory(capability, options):
    call = make_call(1, 1, **{"q_len": 512, "kv_len": 512, **options})
    variant = candidates(describe(*call), capability)[0]
    kernel = TritonAttentionBuilder().kernels(arch=f"sm_{capability}", **variant._asdict())
    assert 0 < kernel.shared_memory <= SHARED_MEMORY[capability]


def backward_of(problem, **more):
    dense = [problem.out_strides] * 4
    return Backward(dataclasses.replace(problem, lse=True), *dense, **more)


@pytest.mark.parametrize(
    ("capability", "head_dim", "dtype"),
    [
        (80, 128, torch.bfloat16),
        (90, 256, torch.float16),
        (100, 64, torch.float32),
        (120, 128, torch.float16),
    ],
)
def test_the_hungriest_backward_passes_compile_and_fit_shared_memory(capability, head_dim, dtype):
    call = make_call(1, 1, head_dim=head_dim, dtype=dtype, mask="additive", mask_shape=(53,))
    for variant in backward_candidates(backward_of(describe(*call)), capability)[0]:
        kernel = TritonAttentionBuilder().kernels(arch=f"sm_{capability}", **variant._asdict())
        assert 0 < kernel.shared_memory <= SHARED_MEMORY[capability]


def test_a_call_without_options_compiles_none_and_shares_its_forward_with_training():
    plain = describe(*make_call(dtype=torch.bfloat16))
    variant = candidates(plain, 80)[0]
    assert variant.options == "none"
    cheap = dataclasses.replace(plain, lse=True, sinks=True, window=(9, 0))
    assert candidates(cheap, 80)[0] == variant


def test_fp32_fits_blackwells_tensor_memory_and_a_tile_that_does_not_is_refused():
    variant = candidates(describe(*make_call(head_dim=512)), 100)[0]
    builder = TritonAttentionBuilder()
    assert builder.kernels(arch="10.0", **variant._asdict()).name == "attend"
    with pytest.raises(CompileError, match="tensor memory"):
        builder.build(arch="10.0", **variant._replace(block_m=128, columns=512, part=512)._asdict())


@pytest.mark.parametrize("name", ["combine", "add_parts", "pad_mask"])
def test_the_small_kernels_compile(name):
    assert TritonAttentionBuilder().kernels(arch="8.0", kernel=name, dtype="bf16").name == name


@pytest.mark.parametrize("capability", [80, 86, 90, 120])
def test_with_jit_forbidden_a_bundle_serves_every_call(capability):
    held = set(bundled(80 if capability == 86 else capability))

    def from_the_bundle(capability, variant):
        if variant not in held:
            raise NotPrebuiltError(str(variant))
        return IDLE

    kernels = triton_kernels(capability, from_the_bundle)
    for seed in range(150):
        problem = describe(*random_call(seed, longest=12))
        assert kernels.plan(problem).name.startswith("triton/")
        problem = dataclasses.replace(
            problem, softcap=[None, 9.0][seed % 2], kv_len=[9, 900][seed % 3 > 0]
        )
        additive = problem.mask_dtype not in (None, torch.bool)
        request = backward_of(problem, d_mask_strides=problem.mask_strides if additive else None)
        assert kernels.plan_forward(problem).name.startswith("triton/")
        assert kernels.plan_backward(request).name.startswith("triton/")
    plain = describe(*make_call(dtype=torch.float16))
    for q_len, kv_len in [(1, 9000), (77, 77), (4096, 77), (4096, 4096)]:
        problem = dataclasses.replace(plain, q_len=q_len, kv_len=kv_len)
        assert "general" not in kernels.plan(problem).name
        assert "general" not in kernels.plan_backward(backward_of(problem)).name
    for size, mask in itertools.product((8, 40, 96, 160), (None, "bool", "additive")):
        problem = describe(*make_call(head_dim=size, dtype=torch.bfloat16, mask=mask))
        assert "general" not in kernels.plan(problem).name


@pytest.mark.parametrize(("archs", "count"), [("8.0", 2), ("8.0;9.0", 4)])
def test_hoppers_kernels_are_bundled_only_for_hopper(monkeypatch, archs, count):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", archs)
    assert len(AttentionBuilder().parts()) == count


def joined(capability, hopper_plan):
    hopper = SimpleNamespace(plan=hopper_plan)
    gpu = Gpu(capability, 132)
    return Attention("test", CudaKernels(hopper, triton_kernels(capability), lambda _: gpu))


@pytest.mark.parametrize(
    ("capability", "name"), [(75, "reference"), (80, "triton"), (90, "hopper"), (100, "triton")]
)
def test_each_gpu_gets_the_kernels_that_it_can_run(capability, name):
    op = joined(capability, lambda problem: Kernel("hopper", print))
    assert op.kernel_name(*make_call()).startswith(name)


def test_hopper_without_nvcc_uses_triton_and_says_so_once(caplog):
    def no_nvcc(problem):
        raise ToolchainError("No nvcc was found.")

    op = joined(90, no_nvcc)
    with caplog.at_level(logging.WARNING, "opbuild"):
        for head_dim in (64, 64, 128):
            assert op.kernel_name(*make_call(head_dim=head_dim)).startswith("triton/")
    assert ["No nvcc" in message for message in caplog.messages] == [True]
