"""Hopper's grouped GEMM: its plans, its launches on a stand-in for the driver, and its results."""

import random

import pytest
import torch

import opbuild
from opbuild.builders.cuda._hopper_gemm import GroupedGemmBuilder
from opbuild.ops.gpu import HOPPER, Gpu
from opbuild.ops.transformer.hopper import grouped, launch
from opbuild.ops.transformer.hopper.grouped import GroupedGemms
from opbuild.ops.transformer.hopper.plan import Extent, candidates, plan, tiling
from opbuild.ops.transformer.layers import Linear
from tests.cuda.fake_driver import recording
from tests.ops.transformer.exact import expected

MARGIN = 8


class Layers:
    """Makes layers whose tensors are slices, with NaN all round them."""

    def __init__(self, device, dtype):
        self.options = {"device": device, "dtype": dtype}
        torch.manual_seed(0)

    def dense(self, *shape, scale=1.0):
        return scale * torch.randn(shape, **self.options)

    def blank(self, batch, length, width, **options):
        size = batch, length + 2, width + 2 * MARGIN
        return torch.full(size, torch.nan, **self.options | options)[:, 1:-1, MARGIN:-MARGIN]

    def sliced(self, *shape, **options):
        return self.blank(*shape, **options).normal_()

    def rotary(self, x, head):
        angles = 6 * torch.rand(x.shape[1] + 3, head // 2, device=x.device)
        return torch.stack((angles.cos(), angles.sin()), -1)[3:]

    def layer(self, x, width, bias=True, tail=None, **epilogue):
        depth = x.shape[2] + (0 if tail is None else tail.shape[2])
        weight = self.dense(width, depth, scale=depth**-0.5)
        epilogue.setdefault("out", self.blank(*x.shape[:2], width))
        return Linear(x, weight, self.dense(width) if bias else None, tail=tail, **epilogue)


def joint_attention(make, head=128, depth=1152):
    layers = []
    for x in make.sliced(2, 300, depth), make.sliced(1, 77, depth):
        heads = {"norm": make.dense(head), "rotary": make.rotary(x, head), "eps": 0.1}
        layers += [make.layer(x, 384, **heads), make.layer(x, 384, **heads), make.layer(x, 384)]
    return layers


def norm_or_rotation(make):
    x = make.sliced(1, 640, 200)
    return [
        make.layer(x, 320, norm=make.dense(64)),
        make.layer(x, 256, bias=False, rotary=make.rotary(x, 128)),
        make.layer(x, 1056, gelu=True),
    ]


def gates(make):
    x, text, residual = make.sliced(3, 130, 1600), make.sliced(2, 5, 1600), make.sliced(3, 130, 288)
    by_token = make.sliced(1, 130, 288, dtype=torch.float32)
    return [
        make.layer(x, 288, gate=make.sliced(3, 1, 288), residual=residual, out=residual),
        make.layer(x, 288, gate=by_token, residual=make.sliced(3, 130, 288)),
        make.layer(text, 32, gate=make.sliced(1, 1, 32)),
        make.layer(text, 64, bias=False, residual=make.sliced(2, 5, 64)),
    ]


def many_rows(make):
    return [make.layer(make.sliced(1, 128 * 39 - 1, 64), 544, gelu=True)]


def tail(make):
    return [make.layer(make.sliced(2, 200, 192), 512, tail=make.sliced(2, 200, 840))]


def too_many_for_one_launch(make):
    inputs = [make.sliced(1, 20, depth) for depth in (64, 72, 64, 64, 64)]
    return [make.layer(x, 32) for x in inputs + inputs[-1:] * 9]


CASES = {
    "joint attention": joint_attention,
    "small heads": lambda make: joint_attention(make, 64, 520),
    "norm or rotation": norm_or_rotation,
    "gates": gates,
    "many rows": many_rows,
    "tail": tail,
    "too many for one launch": too_many_for_one_launch,
}


def run(gemms, layers):
    launches, heads_left, declined = gemms.plan(layers)
    assert heads_left == declined == []
    for each in launches:
        each(layers)


def check(gemms, layers, results):
    run(gemms, layers)
    counts = []
    for layer, wanted in zip(layers, results, strict=True):
        error = (layer.out - wanted).abs() / (wanted.abs() + wanted.square().mean().sqrt())
        right = error < 3 * torch.finfo(layer.out.dtype).eps
        counts += right.sum(), (~layer.out._base.isnan()).sum()
    # Of each layer: the elements that are right, and those that were written.
    assert torch.stack(counts).view(-1, 2).tolist() == [[each.numel()] * 2 for each in results]


def pretend(monkeypatch, processors):
    for module in (grouped, launch):
        monkeypatch.setattr(module, "gpu_of", lambda device: Gpu(HOPPER, processors))
    return GroupedGemms(GroupedGemmBuilder().kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("processors", [2, 14, 132])  # With few, a block walks through many tiles.
@pytest.mark.parametrize("case", CASES)
def test_every_plan_gives_the_right_result(device, dtype, processors, case, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability 9.0")
    gemms, counts, index = pretend(monkeypatch, processors), [1], 0

    def planner(extents, steps, passed, processors):
        plans = sorted(chosen for _, chosen in candidates(extents, steps, processors))
        counts.append(len(plans))
        return plans[index % len(plans)]

    monkeypatch.setattr(launch, "plan", planner)
    results = [expected(layer).to(device) for layer in CASES[case](Layers(device, dtype))]
    while index < max(counts):
        check(gemms, CASES[case](Layers(device, dtype)), results)
        index += 1


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.usefixtures("slow_cublas")
def test_overlapping_launches_give_what_separate_ones_do(device):
    op, make = opbuild.load_op("diffusion_transformer"), Layers(device, torch.bfloat16)
    x, vector = make.dense(1, 2200, 2048), make.dense(2048)

    def chain(wait=lambda: None):
        """Every kernel reads what the one before wrote, as its weight, bias and gate too."""
        y = x
        for _ in range(3):
            (y,) = op.linears([op.Linear(y, y[0, :2048], y[0, 0], norm=vector[:128])])
            wait()
            (gate,) = op.modulations(y[0, :1], [y[0, -2048:]])
            wait()
            (y,) = op.linears([op.Linear(y, y[0, :2048], gate=gate[None], residual=y)])
            wait()
            (y,) = op.norms([op.Norm(y)])
            wait()
        return y

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain()
    for _ in range(10):
        x.normal_()
        graph.replay()
        assert torch.equal(out, chain(torch.cuda.synchronize))


def test_every_plan_covers_each_tile_and_each_step_once():
    rng = random.Random(0)
    for _ in range(300):
        widths = tuple(32 * rng.randint(1, 400) for _ in range(rng.randint(1, 3)))
        extents = [Extent(rng.randint(1, 4), rng.randint(1, 9000), widths) for _ in range(2)]
        steps, processors = rng.randint(1, 240), rng.choice([16, 114, 132])
        plans = [each for _, each in candidates(extents, steps, processors)]
        assert plan(extents, steps, 2**40, processors) in plans
        for width, whole, cut, splits, split_steps in plans:
            tilings = [tiling(extent, width) for extent in extents]
            assert whole + cut == sum((each.rows * each.columns + 1) // 2 for each in tilings)
            assert (splits - 1) * split_steps < steps <= splits * split_steps
            assert cut * splits <= processors


@pytest.fixture
def unplugged(monkeypatch):
    """The GEMMs on CPU tensors, and the launches that they make."""
    gemms = pretend(monkeypatch, 132)
    for job in gemms.build_jobs(torch.bfloat16, torch.device("cuda", 0)):
        job()
    with recording() as launches:
        yield gemms, launches


@pytest.fixture
def slow_cublas(monkeypatch):
    monkeypatch.setattr(launch, "_bytes_after_cublas", lambda layer: 2**40)


@pytest.mark.usefixtures("slow_cublas")
@pytest.mark.parametrize("case", CASES)
def test_layers_of_one_depth_share_a_launch_that_names_all_their_tensors(unplugged, case):
    gemms, launches = unplugged
    planned, layers = (CASES[case](Layers("cpu", torch.bfloat16)) for _ in range(2))
    for each in gemms.plan(planned).launches:
        each(layers)
    arguments = [each.parameters[0] for each in launches if "grouped_kernel" in each.name]
    assert len(arguments) == (4 if case == "too many for one launch" else 1)
    for layer in layers:
        addresses = [t.data_ptr().to_bytes(8, "little") for t in layer if torch.is_tensor(t)]
        assert any(all(address in each for address in addresses) for each in arguments)


def test_a_small_layer_is_left_to_cublas_unless_it_can_join_a_large_one(unplugged):
    gemms, weight = unplugged[0], torch.empty(3072, 3072, dtype=torch.bfloat16)
    inputs = weight.new_empty(1, 4096, 3072), weight.new_empty(1, 128, 3072)
    image, text = (Linear(x, weight, out=torch.empty_like(x)) for x in inputs)
    assert gemms.plan([text]) == ([], [], [0])
    launches, _, declined = gemms.plan([image, text])
    assert (len(launches), declined) == (1, [])


@pytest.mark.usefixtures("slow_cublas")
def test_what_the_kernel_cannot_do_is_left_to_others(unplugged, monkeypatch):
    gemms, make = unplugged[0], Layers("cpu", torch.bfloat16)
    x = make.sliced(2, 9, 72)
    other_heads = [
        make.layer(x, 256, norm=make.dense(256)),
        make.layer(x, 256, norm=make.dense(64).float()),
        make.layer(x, 256, norm=make.dense(128), rotary=make.rotary(x, 64)),
    ]
    assert gemms.plan(other_heads)[1:] == ([0, 1, 2], [])
    refused = [
        make.layer(x, 40),
        make.layer(make.dense(2, 9, 12), 64),
        make.layer(x, 64, tail=x),
        make.layer(x[:1].expand(2, -1, -1), 64),
        Linear(x.float(), torch.zeros(64, 72), out=torch.zeros(2, 9, 64)),
    ]
    assert gemms.plan(refused) == ([], [], [0, 1, 2, 3, 4])
    monkeypatch.setenv("OPBUILD_NO_HOPPER", "1")
    assert gemms.plan(other_heads) == ([], [], [0, 1, 2])
    assert gemms.build_jobs(torch.float16, torch.device("cuda", 0)) == []
