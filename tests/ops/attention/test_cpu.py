"""The C++ attention kernels, for each instruction set."""

import dataclasses
import math
import platform
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from opbuild.builders.cpu import attention as builder_module
from opbuild.builders.cpu.attention import AttentionBuilder
from opbuild.errors import InputError, UnsupportedError
from opbuild.ops.attention import Attention
from opbuild.ops.attention.cpu import CpuKernels
from tests.ops.attention import harness
from tests.ops.attention.cases import (
    DTYPES,
    HEAD_DIMS,
    LAYOUTS,
    MASKS,
    check_against_float64,
    make_call,
    random_call,
)

AVX2 = {"avx", "avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512dq", "avx512bw", "avx512vl"}


class PlainVectors(AttentionBuilder):
    """Any width without its instructions, so that every host can check every tiling."""

    def spec(self, **variant):
        spec = super().spec(**variant)
        flags = tuple(flag for flag in spec.cxx_args if not flag.startswith("-m"))
        more = ["-O1", "-Wno-psabi"]
        if variant["LANES"] == 16:
            more += ["-include", str(Path(__file__).with_name("emulated_amx.h"))]
        return dataclasses.replace(spec, cxx_args=(*flags, *more))


@pytest.fixture(scope="module", params=[4, 8, 16], ids=["portable", "avx2", "avx512"])
def build(request):
    needs = {4: set(), 8: AVX2, 16: AVX512}[request.param]
    builder = AttentionBuilder() if needs <= builder_module.cpu_features() else PlainVectors()
    return partial(builder.kernels, LANES=request.param)


@pytest.fixture(scope="module")
def kernels(build):
    return build()


@pytest.fixture(scope="module")
def op(build, kernels):
    backward = cache(partial(build, BACKWARD=1))
    return Attention("cpu-under-test", CpuKernels("test", kernels, backward), "cpu")


@pytest.fixture(scope="module")
def attention(op):
    return op.attention


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_random_calls_match_float64(attention):
    for seed in range(1000, 1100):
        call = random_call(seed, longest=280)
        check_against_float64(attention(*call), call)


def test_random_bfloat16_calls_match_float64(attention):
    # They may go to the matrix unit, which has its own packing.
    for seed in range(2000, 2060):
        call = random_call(seed, longest=280, dtypes=[torch.bfloat16])
        check_against_float64(attention(*call), call)


def test_random_options_and_gradients_match_float64(op):
    for seed in range(60):
        longest, head_dims = (300, (8, 33)) if seed % 6 == 0 else (90, (1, 16, 40, 64, 200))
        case = harness.random_case(seed, longest=longest, head_dims=head_dims)
        harness.check(op, case, kernels="cpu")


@pytest.mark.parametrize(
    "case",
    [
        partial(harness.make_case, 3, 7, 200, 100, 16),
        partial(harness.make_case, 1, 1, 700, 300, 16, dropout=0.1),
        partial(harness.make_case, 1, 3, 420, 420, 16, kv_heads=1, window=(70, 0)),
        partial(
            harness.make_case, 3, 2, 200, 200, 8, mask="additive", mask_shape=(200,), mask_grad=True
        ),
        partial(harness.make_packed, [400, 0, 3, 90], [300, 8, 0, 99], 2, 16, causal="lower_right"),
        partial(
            harness.make_case,
            1,
            2,
            2,
            5000,
            causal="lower_right",
            window=(3000, 0),
            sinks=True,
            dropout=0.1,
            return_lse=True,
        ),
    ],
    ids=["many heads", "one head", "window", "shared bias", "packed", "decoding"],
)
def test_threads_share_out_options_and_gradients_and_repeat_their_bits(op, threads, case):
    case = case()
    threads(5)
    first, second = (harness.results(partial(harness.call, op), case) for _ in range(2))
    threads(1)
    harness.compare(first, case)
    torch.testing.assert_close(second, first, atol=0, rtol=0)


@pytest.mark.parametrize("bias", [-1e30, torch.finfo(torch.float32).min])
def test_a_row_whose_keys_all_have_a_huge_bias_gets_its_true_gradients(op, bias):
    case = harness.make_case(1, 2, 40, 150, 16, mask="additive", mask_grad=True, window=(None, 70))
    case.mask[:, :, 3::7] = bias
    harness.check(op, case)


def test_a_cap_is_accurate_over_the_range_of_tanh(attention):
    x = torch.logspace(-6, 2, 4096).view(-1, 32, 1, 1) * torch.tensor([1, -1] * 16).view(32, 1, 1)
    one = torch.ones(1, 1, 1, 1)
    _, lse = attention(x, one, one, softcap=1.0, return_lse=True)
    assert (lse / x[..., 0].double().tanh() - 1).abs().max() <= 3 * torch.finfo(torch.float32).eps


def test_random_decoding_calls_match_float64(attention):
    for seed in range(100):
        draw = random.Random(seed)
        group, q_len = draw.choice([1, 1, 2, 3, 4, 7, 8]), draw.choice([1, 1, 1, 2, 3])
        call = make_call(
            2, 2 * group, q_len, draw.randint(1, 400), draw.choice([*HEAD_DIMS, 64, 128]),
            kv_heads=2, dtype=draw.choice(DTYPES), mask=draw.choice(MASKS),
            layouts=[draw.choice(LAYOUTS[:4] if seed % 4 else LAYOUTS) for _ in "qkv"],
            causal=draw.random() < 0.1, seed=seed,
        )  # fmt: skip
        check_against_float64(attention(*call), call)


@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 1, "q_len": 1, "kv_len": 5000, "head_dim": 128},
        {"heads": 4, "kv_heads": 1, "q_len": 1, "kv_len": 4000, "head_dim": 100, "mask": "bool"},
        {"heads": 20, "kv_heads": 1, "q_len": 1, "kv_len": 3000, "dtype": torch.bfloat16},
        {"heads": 2, "kv_heads": 1, "q_len": 9, "kv_len": 3000, "mask": "additive"},
        {"heads": 6, "kv_heads": 3, "q_len": 500, "kv_len": 510, "head_dim": 16, "causal": True},
        {"heads": 1, "q_len": 1545, "kv_len": 77, "head_dim": 40},
    ],
    ids=["one row", "few rows", "one panel", "masked panel", "causal", "many rows"],
)
def test_any_number_of_threads_gives_the_result(attention, threads, shape):
    call = make_call(1, **shape)
    outs = []
    for count in (1, 2, 5):
        threads(count)
        outs.append(attention(*call))
    threads(1)
    for out in outs:
        check_against_float64(out, call)


@pytest.mark.parametrize("q_len", [1, 20])
def test_parts_of_the_keys_may_be_wholly_masked(attention, threads, q_len):
    call = make_call(1, 1, q_len, 6000, 64)
    calls = [call._replace(mask=torch.arange(6000) >= first) for first in (5900, 6000)]
    threads(4)
    outs = [attention(*call) for call in calls]
    threads(1)
    for out, call in zip(outs, calls, strict=True):
        check_against_float64(out, call)


@pytest.mark.parametrize("q_len", [2, 150])
def test_skipping_masked_blocks_loses_no_visible_key(attention, q_len):
    call = make_call(2, 2, q_len, 500, 16)
    key, query = torch.arange(500), torch.arange(q_len)[:, None] + 500 - q_len
    for mask in (
        key >= torch.tensor([0, 300]).view(2, 1, 1, 1),
        key < torch.tensor([129, 256]).view(2, 1, 1, 1),
        (key <= query) & (key > query - 70),
        key == query * 7 % 500,
        key != query * 7 % 500,
        (query % 100 < 50).expand(-1, 500).contiguous(),
        ((key * 2 + query) % 256).to(torch.uint8).view(torch.bool),
    ):
        plain = call._replace(mask=mask.view(torch.uint8) != 0)
        check_against_float64(attention(*call._replace(mask=mask)), plain)


@pytest.mark.parametrize("heads", [1, 32])
def test_weights_are_accurate_over_the_range_of_exp(attention, heads):
    # Two keys with scores 0 and x, and values 0 and 1, give sigmoid(x).
    x = torch.linspace(-60, 20, 8192).view(-1, heads, 1, 1)
    pair = torch.tensor([0.0, 1.0]).view(1, 1, 2, 1)
    exact = x.double().sigmoid()
    error = (attention(x, pair, pair) / exact - 1).abs()
    assert (error <= (3 + x.abs() / 2) * torch.finfo(torch.float32).eps).all()


@pytest.mark.parametrize("q_len", [1, 40])
def test_huge_scores_and_biases_behave_as_in_torch(attention, q_len):
    q, k, v, *_ = make_call(1, 1, q_len, 300, 8)
    best = (q @ k.mT).argmax(-1)[0, 0]
    assert torch.equal(attention(q, k, v, scale=1e12), v[:, :, best])
    lowest = torch.full((300,), torch.finfo(torch.float32).min)
    torch.testing.assert_close(attention(q, k, v, lowest), v.mean(2, keepdim=True).expand_as(q))
    v[:, :, 1:] = 1e38
    assert torch.equal(attention(q, k, v, torch.arange(300) == 0), v[:, :, :1].expand_as(q))


@pytest.mark.parametrize("q_len", [3, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_reaches_its_own_row_and_no_other(attention, dtype, q_len):
    q, k, v, *_ = make_call(1, 2, q_len, 200, 16, dtype=dtype)
    clean = attention(q, k, v)
    q[0, 0, 1, 5] = k[0, 1, 150, 0] = math.nan
    clean[0, 0, 1] = clean[0, 1] = math.nan
    torch.testing.assert_close(attention(q, k, v), clean, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("q_len", [1, 17])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_read_exactly_and_rounded_to_nearest_even(attention, dtype, q_len):
    # The mean of each number and the next one is a tie.
    bits = torch.arange(-32768, 32768, dtype=torch.int32).view(1, -1, 1, 512)
    v = torch.cat([bits, bits + 1], dim=2).to(torch.int16).view(dtype)
    if dtype == torch.bfloat16:
        v[v.abs() < 2.0**-125] = 0  # Intel's matrix unit has no denormal numbers.
    q, k = (torch.zeros(1, 128, n, 16, dtype=dtype) for n in (q_len, 2))
    mean = (v.float().sum(2, keepdim=True) / 2).to(dtype).expand(-1, -1, q_len, -1)
    torch.testing.assert_close(attention(q, k, v), mean, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("q_len", [2, 20])
@pytest.mark.parametrize("far", [0, 1, 2, 3], ids=["batch", "head", "position", "element"])
def test_offsets_past_2_to_the_31_are_right(attention, far, q_len):
    call = make_call(2, 2, q_len, 20, 16, dtype=torch.bfloat16, mask="additive")
    spread = []
    for tensor in call[:4]:
        strides = list(tensor.contiguous().stride())
        strides[far] = 2**31 // (tensor.size(far) - 1) + 4096
        # Pages that are never touched take no memory.
        spread.append(torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor))
    assert torch.equal(attention(*spread), attention(*call))


def test_python_threads_may_call_at_once(attention):
    calls = [make_call(1, 2, 30 + 20 * i, 200, 8 + 24 * i, seed=i) for i in range(4)] * 5
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda call: attention(*call), calls))
    for out, call in zip(outs, calls, strict=True):
        torch.testing.assert_close(out, attention(*call))


def test_the_kernel_refuses_tensors_that_would_take_it_out_of_bounds(kernels):
    q, k, v, *_ = make_call()
    good = {"q": q, "k": k, "v": v, "mask": None, "out": torch.empty_like(q)}
    for bad in (
        {"k": k[:, :, 1:]},
        {"k": k[0]},
        {"v": v.half()},
        {"out": good["out"][:1]},
        {"out": torch.empty(2, 2, 64, 37).mT},
        {"mask": torch.ones(2, 2, 37, 52, dtype=torch.bool)},
        {"mask": torch.ones(2, 2, 37, 53, dtype=torch.int16)},
        {"k": k[:, :0], "v": v[:, :0]},
    ):
        with pytest.raises(InputError):
            kernels.attend(False, 1.0, *(good | bad).values())


@pytest.mark.parametrize("backward", [False, True])
def test_memory_does_not_grow_with_the_square_of_the_length(backward):
    def kilobytes(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    op = AttentionBuilder().load()

    def attention(q, *rest):
        out = op.attention(q.requires_grad_(backward), *rest)
        return backward and out.backward(out.detach())

    call = make_call(1, 1, 16384, 16384, 8, causal=True)
    attention(*make_call())
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        pytest.skip("this kernel cannot reset a process's peak memory")
    before = kilobytes("VmRSS")
    attention(*call)
    # The scores would take 1 GiB.
    assert (
        kilobytes("VmHWM") - before < (8192 if backward else 4096) + 256 * torch.get_num_threads()
    )


@pytest.mark.parametrize(
    ("features", "lanes"),
    [(set(), 4), (AVX2 - {"fma"}, 4), (AVX2, 8), (AVX512 - {"avx512bw"}, 8), (AVX512, 16)],
)
def test_the_widest_vectors_of_the_host_are_chosen(monkeypatch, features, lanes):
    monkeypatch.setattr(builder_module, "cpu_features", lambda: frozenset(features))
    spec = AttentionBuilder().spec()
    assert spec.defines == (("LANES", str(lanes)),)
    assert {flag[2:] for flag in spec.cxx_args if flag.startswith("-m")} <= features


def test_a_host_without_avx2_runs_the_portable_kernel_and_refuses_the_others(monkeypatch):
    monkeypatch.setattr(builder_module, "cpu_features", frozenset)
    assert AttentionBuilder().load().kernel_name(*make_call()) == "cpu/portable"
    with pytest.raises(UnsupportedError, match="needs avx2"):
        AttentionBuilder().kernels(LANES=8)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the wider variants are for x86-64")
def test_every_variant_builds_on_any_host():
    builder = AttentionBuilder()
    assert len({builder.build(**variant) for variant in builder.variants()}) == 6
