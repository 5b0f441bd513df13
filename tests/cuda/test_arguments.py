"""What reaches the driver, and what is refused before it. The driver is a stand-in."""

import collections
import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

from opbuild import TensorMap
from opbuild.cuda.launch import LATE
from opbuild.errors import InputError, KernelError, UnsupportedError
from tests.cuda import fake_driver
from tests.cuda.conftest import SampleBuilder

GPU = torch.device("cuda", 0)
X = torch.ones(8)


@pytest.fixture
def launches():
    with fake_driver.recording() as launches:
        yield launches


def sent(launches):
    return b"".join(launches[-1].parameters)


def test_a_launch_has_its_shape_stream_and_arguments_from_any_thread(kernels, launches):
    out = torch.empty(8)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernels.scale[(3, 2), [32], 100], X, out, 2, numpy.int64(8)).result()
    assert launches[0][:6] == ("scale", (3, 2, 1), (32, 1, 1), 100, fake_driver.STREAM, {})
    assert sent(launches) == struct.pack("<QQfi", X.data_ptr(), out.data_ptr(), 2.0, 8)


def test_numbers_take_the_parameters_own_types(kernels, launches):
    kernels.numbers[1, 1](None, True, -3, 65535, -(2**63), 2**64 - 1, 1.5, -2.5, 0.1)
    given = (0, True, -3, 65535, -(2**63), 2**64 - 1, 1.5, 0xC020, 0.1)
    assert sent(launches) == struct.pack("<Q?bHqQeHd", *given)


def freed():
    x = torch.ones(8)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((X, X, 1.0), r"scale\(float\* x, float\* out, float by, int n\) takes 4 .* got 3"),
        ((X.half(), X, 1.0, 8), r"x \(float\*\) must be torch.float32, and is torch.float16"),
        ((X, X.to("meta"), 1.0, 8), "out .* must be on cuda:0, and is on meta"),
        ((X, 4096, 1.0, 8), "out .* takes a tensor or None"),
        ((X, X, X[0], 8), "by .* takes a number.*item"),
        ((X, X, 1.0, 8.0), "n .* takes a whole number"),
        ((X, X, 1.0, 2**31), "n .* cannot hold 2147483648"),
        ((X, X, 1e39, 8), "by .* cannot hold"),
        ((X[:1].expand(8), X, 1.0, 8), r"strides \(0,\).*strided=True"),
        ((freed(), X, 1.0, 8), "storage holds 0"),
        ((X.to_sparse(), X, 1.0, 8), "plain dense tensor"),
        ((torch.tensor([1j]).conj().imag, X, 1.0, 1), "negated"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_runs(kernels, launches, arguments, words):
    with pytest.raises(InputError, match=words):
        kernels.scale[1, 32](*arguments)
    assert not launches


def test_a_pointer_takes_what_its_type_can_mean(kernels, launches):
    words, pairs = torch.ones(4, dtype=torch.int32), X.half()
    kernels.pointers[1, 1](X.bool(), X, words, pairs)
    kernels.pointers.configure(1, 1, strided=True)(X[::2], None, words.to(torch.uint32), pairs)
    assert len(launches) == 2
    with pytest.raises(InputError, match=r"wide .* multiple of 16 bytes"):
        kernels.pointers[1, 1](None, X[2:], None, None)
    with pytest.raises(InputError, match=r"pairs .* must be torch\.float16"):
        kernels.pointers[1, 1](None, None, None, X.bfloat16())


def test_autograd_learns_of_what_a_kernel_may_write(kernels, launches):
    x, out = torch.ones(8), torch.ones(8)
    kernels.scale[1, 32](x, out, 1.0, 8)
    assert (x._version, out._version) == (0, 1)


class Job(ctypes.Structure):
    _fields_ = (
        ("tag", ctypes.c_int8),
        ("weight", ctypes.c_double),
        ("ranges", ctypes.c_int * 4),
        ("out", ctypes.c_void_p),
    )


def test_a_struct_is_laid_out_as_the_compiler_has_it(kernels, launches):
    out = torch.zeros(1, dtype=torch.int64)
    expected = Job(5, 0.5, (1, 2, 3, 4), out.data_ptr())
    backwards = collections.namedtuple("Range", "end begin")(4, 3)
    for job in (
        {"out": out, "tag": 5, "weight": 0.5, "ranges": [{"begin": 1, "end": 2}, backwards]},
        (5, 0.5, [(1, 2), (3, 4)], out),
        expected,
    ):
        kernels.by_value[1, 1](job)
        assert sent(launches) == bytes(expected)


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (
            {"tag": 1, "wait": 1.0, "ranges": None, "out": None},
            "lacks weight and has no field wait",
        ),
        ((1, 1.0, [(1, 2)], None), r"job\.ranges .* takes a list of 2"),
        ((1, 1.0, [(1, 2), (3, 0.5)], None), r"job\.ranges\[1\]\.end"),
        ((1, 1.0, None, X), r"job\.out .* must be torch\.int64"),
        (b"\0" * 8, "has 40 bytes, and got 8"),
    ],
)
def test_a_wrong_field_is_named(kernels, launches, job, words):
    with pytest.raises(InputError, match=words):
        kernels.by_value[1, 1](job)


def test_late_values_fill_their_places_in_the_order_of_declaration(kernels, launches):
    job = {"out": LATE, "tag": LATE, "weight": 0.5, "ranges": [(1, 2), (LATE, 4)]}
    launch = kernels.by_value.configure(1, 1).bind(GPU, job)
    for tag in (5, 6):
        launch(tag, 3, 4096)
        assert sent(launches) == bytes(Job(tag, 0.5, (1, 2, 3, 4), 4096))


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ((2**31, 1), "a grid is"),
        (((1, 65536), 1), "a grid is"),
        ((-1, 1), "a grid is"),
        ((7.5, 1), "a grid is"),
        ((1, 0), "a block is"),
        ((1, (1, 1, 65)), "a block is"),
        ((1, (32, 3)), "96 threads.* allow 64"),
        ((1, 1, -1), "count of bytes"),
        (4, r"\[grid, block\]"),
    ],
)
def test_a_shape_past_the_limits_is_refused(kernels, launches, shape, words):
    with pytest.raises(InputError, match=words):
        kernels["second::twin"][shape]()


def test_a_launch_is_never_planned_for_tensors_on_the_host(kernels):
    with pytest.raises(InputError, match="runs on a GPU, and its tensors are on cpu"):
        kernels.scale.configure(1, 1).bind(X.device, LATE, LATE, 1.0, 8)


def test_an_empty_grid_launches_nothing(kernels, launches):
    kernels.scale[0, 32](X[:0], X[:0], 1.0, 0)
    assert not launches


def test_static_shared_memory_counts_towards_the_limit(kernels, launches):
    kernels.reverse[1, 1, 226 * 1024](X, 8)
    with pytest.raises(UnsupportedError, match="shared memory"):
        kernels.reverse[1, 1, 227 * 1024](X, 8)


def test_only_a_kernel_that_waits_starts_early(kernels, launches):
    kernels.ranks.configure(4, 1, cluster=2, dependent=True)(None)
    kernels.scale.configure(1, 1, dependent=True, cooperative=True)(None, None, 1.0, 0)
    assert [each.attributes for each in launches] == [{4: (2, 1, 1), 6: (1, 0, 0)}, {2: (1, 0, 0)}]
    with pytest.raises(InputError, match="no whole number"):
        kernels.ranks.configure(3, 1, cluster=2)


def test_the_code_that_suits_the_gpu_is_chosen(kernels):
    with fake_driver.recording((8, 9)):
        assert kernels.scale.capability(GPU) == (8, 0)
        with pytest.raises(UnsupportedError, match="clusters need"):
            kernels.scale.configure(2, 1, cluster=2)(None, None, 1.0, 0)
        with pytest.raises(UnsupportedError, match=r"built for 9\.0, and this GPU is 8\.9"):
            kernels.ranks[1, 1](None)
    with fake_driver.recording((9, 0)):
        assert kernels.scale.capability(GPU) == (9, 0)


def test_a_refused_launch_raises_with_the_drivers_reason(kernels):
    with fake_driver.driving() as driver, pytest.raises(KernelError, match="stand-in refused"):
        driver.failure = 1
        kernels.scale.configure(1, 1)(X, X, 1.0, 8)


def test_a_tensor_map_has_its_tensors_address_and_sizes(kernels, launches):
    x = torch.ones(20, 64)[2:, :32]
    kernels.load_box[1, 1](TensorMap.of(x, (8, 32)), None, 0)
    assert struct.unpack_from("<Q8x2Q", sent(launches)) == (x.data_ptr(), 32, 18)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (TensorMap.of(torch.ones(4, 6), (4, 4)), "strides that are multiples of 16"),
        (TensorMap.of(torch.ones(4, 64), (4, 64), swizzle=128), "fit the swizzle"),
        (TensorMap.of(torch.ones(4, 64), (300, 4)), "1 to 256"),
        (TensorMap.of(torch.ones(4, 64)[:, 1:], (4, 4)), "multiple of 16 bytes"),
        (TensorMap(X, X.dtype, (8, 2), (32,), (8, 1)), "reaches over 64 bytes"),
        (X, "takes a TensorMap"),
    ],
)
def test_a_tensor_map_that_the_copy_engine_cannot_take_is_refused(kernels, launches, given, words):
    with pytest.raises(InputError, match=words):
        kernels.load_box[1, 1](given, None, 0)


def test_kernels_are_found_by_name(kernels):
    assert kernels["fill<__half,2>"].name == "fill<__half,2>"
    assert kernels.constants == {"kLow": -7, "kHigh": 4_000_000_000}
    assert {"scale", "reverse", "twin"} < set(dir(kernels))
    assert not hasattr(kernels, "absent")
    with pytest.raises(InputError, match=r"(?s)no kernel 'fill'.*fill<float>"):
        kernels["fill"]
    with pytest.raises(InputError, match="first::twin, second::twin"):
        kernels["twin"]
    with pytest.raises(InputError, match=r"kernel\[grid, block\]"):
        kernels.scale(X, X, 1.0, 8)
    assert SampleBuilder().load() is kernels
