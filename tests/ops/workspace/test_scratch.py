import multiprocessing
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import opbuild
from opbuild.errors import InputError
from opbuild.ops.workspace import ALIGNMENT, blocks, cache, scratch
from tests.ops.inference.helpers import small_cache

DTYPES = [torch.uint8, torch.float16, torch.float32, torch.int64]


@pytest.mark.parametrize("seed", range(3))
def test_live_tensors_keep_their_values_through_growth_release_and_retake(workspace, device, seed):
    rng, live = random.Random(seed), []
    for step in range(300):
        action = rng.random()
        if action < 0.5:
            shape = [rng.randint(0, 30) for _ in range(rng.randint(0, 3))]
            dtype = rng.choice(DTYPES)
            tensor = workspace.scratch(shape, dtype, device)
            assert (list(tensor.shape), tensor.dtype, tensor.device.type) == (shape, dtype, device)
            assert tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0
            # Only a derived view is kept: it must protect the memory as well.
            live.append((tensor.fill_(step % 100).view(-1), step % 100))
            del tensor
        elif action < 0.9:
            live = rng.sample(live, rng.randint(0, len(live)))
        else:
            rng.choice([workspace.release, workspace.retake])()
        assert all((tensor == value).all() for tensor, value in live)


def test_tensors_held_together_come_to_share_one_block_that_is_reused(workspace, device):
    def pair():
        a, b = (workspace.scratch((1000,), torch.float32, device) for _ in range(2))
        return a.data_ptr(), b.data_ptr()

    pair()
    first, second = pair()
    assert second - first == 4096
    assert pair() == (first, second)


def test_always_holding_the_last_tensor_does_not_grow_the_arena_for_ever(workspace, device):
    before = workspace.nbytes()
    for _ in range(500):
        held = workspace.scratch((1024,), torch.uint8, device)
    assert held.numel() <= workspace.nbytes() - before <= 4 * 1024


def test_release_frees_the_arena_and_retake_restores_its_size(workspace, device):
    workspace.release()
    before = workspace.nbytes(device)
    workspace.scratch((1 << 20,), torch.uint8)
    workspace.release("meta")
    assert workspace.nbytes(device) == before + (1 << 20)
    workspace.release(device)
    assert workspace.nbytes(device) == before
    workspace.retake(device)
    assert workspace.nbytes(device) >= before + (1 << 20)


def test_a_request_that_cannot_be_met_does_not_spoil_later_ones(workspace, device):
    before = workspace.nbytes()
    with pytest.raises(RuntimeError, match="allocate"):
        workspace.scratch((1 << 50,), torch.uint8, device)
    assert workspace.scratch((512,), torch.uint8, device).fill_(1).sum() == 512
    assert workspace.nbytes() == before + 512


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("shape", [(1 << 50,), (1 << 32, 1 << 32), (0, 1 << 70)], ids=str)
def test_a_refused_request_leaves_no_trace(workspace, device, shape, busy):
    live = [workspace.scratch((256,), torch.uint8, device)] * busy
    with pytest.raises((RuntimeError, InputError), match=r"allocate|more than any memory"):
        workspace.scratch(shape, torch.float32, device)
    workspace.release()
    workspace.retake()
    live.append(workspace.scratch((256,), torch.uint8, device).fill_(1))
    assert live[-1].sum() == 256


def test_what_is_done_to_a_tensors_storage_does_not_reach_its_neighbours(workspace, device):
    workspace.scratch((4096,), torch.float32, device)
    first, second = (workspace.scratch((64,), torch.float32, device).fill_(n) for n in (1, 2))
    assert second.data_ptr() - first.data_ptr() == first.nbytes
    assert first.untyped_storage().nbytes() == first.nbytes
    first.untyped_storage().fill_(0)
    with pytest.raises(RuntimeError, match="not resizable"):
        first.untyped_storage().resize_(512)
    assert (second == 2).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_tensors_sent_from_a_worker_keep_their_own_values(cpu):
    workspace = opbuild.load_op("workspace")

    def collate(n):
        time.sleep(0.05)  # The previous tensor is sent and dropped, so the arena rewinds.
        return workspace.scratch((16,), torch.float32).fill_(n)

    loader = DataLoader(range(4), None, num_workers=1, collate_fn=collate)
    assert [int(tensor[0]) for tensor in list(loader)] == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("module", [blocks, cache, scratch], ids=lambda module: module.__name__)
def test_a_child_forked_while_another_thread_holds_a_lock_can_work(cpu, module):
    workspace = opbuild.load_op("workspace")

    def work():
        workspace.scratch((4,), torch.float32)
        small_cache(workspace, "cpu")

    child = multiprocessing.get_context("fork").Process(target=work)
    with ThreadPoolExecutor(1) as other:
        other.submit(module._lock.acquire).result()
        child.start()
        other.submit(module._lock.release).result()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_threads_on_one_stream_never_share_memory(workspace, device):
    def work(value):
        for _ in range(100):
            tensor = workspace.scratch((5000,), torch.int64, device).fill_(value)
            assert (tensor == value).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_an_arena_made_in_inference_mode_serves_autograd_later(workspace, device):
    with torch.inference_mode():
        workspace.scratch((1024,), torch.float32, device)
    x = torch.randn(4, device=device, requires_grad=True)
    loss = (x * workspace.scratch((4,), torch.float32, device).fill_(3)).sum()
    workspace.scratch((4,), torch.float32, device).zero_()
    loss.backward()
    assert x.grad.tolist() == [3] * 4


def test_scratch_traces_in_one_graph(workspace, device):
    def double(x):
        return workspace.scratch(x.shape, x.dtype, x.device).copy_(x) + x

    x = torch.randn(3, 5, device=device)
    assert torch.equal(torch.compile(double, fullgraph=True, backend="aot_eager")(x), 2 * x)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (((-1, 4), torch.float32), "shape"),
        ((7, torch.float32), "shape"),
        (((2.5,), torch.float32), "shape"),
        (((4,), "float32"), "dtype"),
        (((4,), torch.float32, "nowhere"), "not a device"),
    ],
)
def test_bad_requests_are_refused(workspace, arguments, cause):
    with pytest.raises(InputError, match=cause):
        workspace.scratch(*arguments)
