"""What only a GPU can show: blocks that take many rows, overlapping launches, and cuBLAS's path."""

import pytest
import torch

import opbuild
from opbuild.errors import InputError
from tests.ops.spatial.exact import Draw
from tests.ops.transformer import test_op
from tests.ops.transformer.exact import angles, check, inside

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]


@pytest.fixture
def op(device):
    return opbuild.load_op("diffusion_transformer")


@pytest.mark.parametrize(("length", "width"), [(20011, 64), (1201, 1536), (701, 2432)])
def test_norms_of_more_rows_than_the_gpu_holds_at_once(op, draw, length, width):
    x, each = inside(draw, 2, length, width), draw(2, 1, width)
    by_token = draw(1, length, width).float()
    check(op, [op.Norm(x, each, by_token), op.Norm(x[:, :77], each), op.Norm(x, each, each)])
    check(op, [op.Norm(x, each, each, out=x)])


@pytest.mark.parametrize(("batch", "length"), [(1, 150), (2, 70), (2, 2050)])
def test_a_block_without_the_hopper_kernels(op, draw, batch, length, monkeypatch):
    monkeypatch.setenv("OPBUILD_NO_HOPPER", "1")
    test_op.test_a_block_of_two_streams(op, draw, batch, length)


def test_overlapping_launches_give_what_separate_ones_do(op, device):
    draw = Draw(device, torch.bfloat16)
    x, rotary = draw(1, 3000, 1024), angles(draw, 3000, 128)

    def run(wait=lambda: None):
        """Every kernel reads what the one before wrote, its weights and modulations included."""
        y = x
        for _ in range(4):
            (y,) = op.norms([op.Norm(y, y[:, -1:], y[:, -2:-1])])
            wait()
            (y,) = op.linears([op.Linear(y, norm=y[0, -1, :128], rotary=rotary)])
            wait()
            (y,) = op.linears([op.Linear(y, gate=y[:, -1:], residual=x)])
            wait()
        return y

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()
    for _ in range(10):
        x.normal_()
        graph.replay()
        assert torch.equal(out, run(torch.cuda.synchronize))


def test_tensors_on_the_cpu_are_refused(op):
    with pytest.raises(InputError, match="runs on a GPU"):
        op.linears([op.Linear(torch.zeros(1, 2, 8, dtype=torch.bfloat16), gelu=True)])
