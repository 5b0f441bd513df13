import copy
import gc
import pickle
import random

import pytest
import torch

import opbuild
from opbuild.errors import InputError
from opbuild.ops.workspace import ALIGNMENT, memory
from tests.ops.inference.helpers import FLOATS, awkward, small_cache, tokens


@pytest.mark.parametrize("seed", range(4))
def test_appending_equals_concatenating(device, portable, seed):
    workspace, rng = opbuild.load_op("workspace", portable=portable), random.Random(seed)
    for _ in range(12):
        batch, heads, size = rng.randint(1, 3), rng.randint(1, 4), rng.choice([1, 3, 8, 40, 64])
        dtype, on_device = rng.choice([*FLOATS, torch.int8, torch.float64]), rng.random() < 0.4
        sizes = {"batch": batch + rng.randint(0, 1), "heads": heads, "head_size": size}
        cache = small_cache(workspace, device, dtype=dtype, max_tokens=30, **sizes)
        history = [], []
        for _ in range(3):
            shape = (batch, heads, rng.randint(0, 10), size)
            new = [awkward(rng, shape, dtype, device) for _ in range(2)]
            length = sum(x.size(2) for x in history[0]) + shape[2]
            end = torch.tensor(length, device=device, dtype=torch.int32) if on_device else None
            for view, past, x in zip(cache.append(1, *new, end), history, new, strict=True):
                past.append(x)
                assert view.size(2) == (30 if on_device else length)
                assert torch.equal(view[:, :, :length], torch.cat(past, 2))
                assert not view[:, :, length:].any()
        assert (cache.length(0), cache.length(1)) == (0, None if on_device else length)


def test_each_layer_is_aligned(workspace, device):
    cache = small_cache(workspace, device, layers=5, head_size=3)
    x = torch.ones(2, 2, 1, 3, device=device)
    assert {cache.append(layer, x, x)[0].data_ptr() % ALIGNMENT for layer in range(5)} == {0}


@pytest.mark.parametrize("on_device", [False, True])
def test_running_past_the_end_is_refused_and_loses_nothing(workspace, device, on_device):
    cache, first = small_cache(workspace, device), tokens(7, device)
    keys, _ = cache.append(0, *first)
    with pytest.raises(InputError, match=r"reach 9 tokens.*holds 8"):
        cache.append(0, *tokens(2, device), torch.tensor(9, device=device) if on_device else None)
    assert cache.length(0) == 7 and torch.equal(keys, first[0])


def test_growing_keeps_the_contents_and_old_views(workspace, device):
    cache, first, second = small_cache(workspace, device), tokens(8, device), tokens(4, device)
    old, _ = cache.append(0, *first)
    cache.grow(max_tokens=12, batch=3)
    _, values = cache.append(0, *second)
    assert torch.equal(values, torch.cat([first[1], second[1]], 2))
    cache.reset()
    assert torch.equal(old, first[0]) and (cache.max_tokens, cache.batch) == (12, 3)


def test_growth_that_runs_out_of_memory_loses_nothing(workspace, device):
    cache, first = small_cache(workspace, device), tokens(3, device)
    cache.append(0, *first)
    with pytest.raises(RuntimeError, match="allocate"):
        cache.grow(max_tokens=1 << 42)
    assert cache.max_tokens == 8
    assert torch.equal(cache.append(0, *tokens(0, device))[0], first[0])


def test_a_view_outlives_release_and_retake(workspace, device):
    gc.collect()
    before = workspace.nbytes()
    cache, first = small_cache(workspace, device), tokens(8, device)
    keys, _ = cache.append(0, *first)
    workspace.release()
    assert not cache.is_allocated and workspace.nbytes() <= before
    with pytest.raises(InputError, match="retake"):
        cache.append(0, *tokens(1, device))
    workspace.retake()
    assert cache.append(0, *tokens(1, device))[0].size(2) == 1
    assert torch.equal(keys, first[0])


def test_a_dropped_cache_is_freed_without_the_garbage_collector(workspace, device):
    gc.collect()
    before = workspace.nbytes()
    cache = small_cache(workspace, device)
    assert workspace.nbytes() == before + 2 * 2 * 2 * 2 * 8 * 8 * 4
    del cache
    assert workspace.nbytes() == before


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("rows", "end"), [(slice(0, 599), 600), (slice(1, 600), 599)])
def test_a_cache_can_append_its_own_views(device, portable, rows, end, compiled):
    workspace = opbuild.load_op("workspace", portable=portable)
    cache = small_cache(workspace, device, max_tokens=600)
    keys, values = (held[:, :, rows] for held in cache.append(0, *tokens(600, device)))
    expected = values.clone(), keys.clone()

    def swap():
        return cache.append(0, values, keys, end)

    torch.compiler.reset()
    held = (torch.compile(swap, fullgraph=True, backend="eager") if compiled else swap)()
    assert all(torch.equal(x[:, :, -599:], y) for x, y in zip(held, expected, strict=True))


COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_holds_the_same_tokens_in_memory_of_its_own(workspace, device, how):
    cache, first = small_cache(workspace, device), tokens(3, device)
    cache.append(0, *first)
    twin, ours, theirs = COPIES[how](cache), tokens(2, device), tokens(1, device)
    keys, _ = twin.append(0, *ours)
    assert torch.equal(cache.append(0, *theirs)[0], torch.cat([first[0], theirs[0]], 2))
    assert torch.equal(keys, torch.cat([first[0], ours[0]], 2))
    assert keys.data_ptr() % ALIGNMENT == 0 and twin.is_empty(1)
    workspace.release()
    assert not twin.is_allocated and not COPIES[how](twin).is_allocated


def test_reset_can_keep_a_prefix(workspace, device):
    cache, first, second = small_cache(workspace, device), tokens(6, device), tokens(1, device)
    keys, _ = cache.append(0, *first)
    cache.reset(0, keep=2)
    assert not keys[:, :, 2:].any()
    assert torch.equal(cache.append(0, *second)[0], torch.cat([first[0][:, :, :2], second[0]], 2))
    with pytest.raises(InputError, match="layer 1 does not hold 2"):
        cache.reset(keep=2)
    assert cache.length(0) == 3


def test_a_cache_made_in_inference_mode_works_outside_it(workspace, device):
    with torch.inference_mode():
        cache = small_cache(workspace, device)
    cache.reset()
    key, value = tokens(2, device)
    keys, _ = cache.append(0, key.clone().requires_grad_(), value)
    assert torch.equal(keys, key) and not keys.requires_grad


def test_append_traces_in_one_graph(workspace, device):
    cache = small_cache(workspace, device)
    step = torch.compile(
        lambda k, v, end: cache.append(0, k, v, end)[1] + 1, fullgraph=True, backend="aot_eager"
    )
    steps = [tokens(1, device) for _ in range(3)]
    for index, new in enumerate(steps):
        out = step(*new, torch.tensor(index + 1, device=device))
    assert torch.equal(out[:, :, :3], torch.cat([value for _, value in steps], 2) + 1)
    with pytest.raises(InputError, match="reach 9 tokens"):
        step(*steps[0], torch.tensor(9, device=device))


def test_a_block_carries_torch_compiles_mark_for_a_fixed_address(cpu):
    marked = torch.empty(1)
    torch._dynamo.mark_static_address(marked, guard=False)
    block = small_cache(opbuild.load_op("workspace"), cpu)._blocks[0]
    assert vars(block.tensor) == vars(marked) != {}


BAD_APPENDS = {
    "layers 0 to 1": lambda c, k, v: c.append(2, k, v),
    "layer -1": lambda c, k, v: c.append(-1, k, v),
    "must be a tensor": lambda c, k, v: c.append(0, None, v),
    "alike": lambda c, k, v: c.append(0, k, v[:, :, :1]),
    "float16": lambda c, k, v: c.append(0, k.half(), v.half()),
    "on meta": lambda c, k, v: c.append(0, k.to("meta"), v.to("meta")),
    "up to 2": lambda c, k, v: c.append(0, k.repeat(2, 1, 1, 1), v.repeat(2, 1, 1, 1)),
    r"keys are \[2, 2, 8\]": lambda c, k, v: c.append(0, k[0], v[0]),
    "at most 2": lambda c, k, v: c.append(0, k, v, 5),
    "cannot end at 1": lambda c, k, v: c.append(0, k, v, 1),
    "an integer or a tensor": lambda c, k, v: c.append(0, k, v, 2.0),
    "one int32 or int64": lambda c, k, v: c.append(0, k, v, k.new_tensor(2.0)),
    "only the device knows": lambda c, k, v: (
        c.append(0, k, v, k.new_tensor(2).long()),
        c.append(0, k, v),
    ),
}


@pytest.mark.parametrize("cause", BAD_APPENDS)
def test_bad_appends_are_refused(workspace, device, cause):
    with pytest.raises(InputError, match=cause):
        BAD_APPENDS[cause](small_cache(workspace, device), *tokens(2, device))


@pytest.mark.parametrize("change", [{"layers": 0}, {"max_tokens": -1}, {"heads": 2.0}])
def test_bad_sizes_are_refused_by_name(workspace, device, change):
    with pytest.raises(InputError, match=next(iter(change))):
        small_cache(workspace, device, **change)


class StagedGraphs:
    """Stands in for a driver: the test says when a capture runs, and when its graph is gone."""

    def __init__(self, kernels, monkeypatch):
        self.append, self.capture, self.finished = kernels.append, None, []
        monkeypatch.setattr(memory, "is_capturing", lambda device: self.capture is not None)

    def watch_capture(self, tensor):
        return self.capture

    def pop_finished_capture(self):
        return self.finished.pop() if self.finished else None


@pytest.fixture
def staged(cpu, monkeypatch):
    workspace = opbuild.load_op("workspace")
    workspace.kernels = StagedGraphs(workspace.kernels, monkeypatch)
    gc.collect()
    return workspace, workspace.kernels


def test_a_block_is_kept_until_the_last_graph_that_used_it_is_gone(staged):
    workspace, graphs = staged
    before, cache = workspace.nbytes(), small_cache(workspace, "cpu")
    layer_bytes = (workspace.nbytes() - before) // 2
    for graphs.capture in (-1, -2):
        address = cache.append(0, *tokens(1, "cpu"), torch.tensor(1))[0].data_ptr()
    graphs.capture = None
    cache.release()
    assert workspace.nbytes() == before + layer_bytes
    cache.retake()
    keys, _ = cache.append(0, *tokens(0, "cpu"), torch.tensor(0))
    assert keys.data_ptr() == address and not keys.any()
    del cache
    graphs.finished.append(-1)
    assert workspace.nbytes() == before + layer_bytes
    graphs.finished.append(-2)
    assert workspace.nbytes() == before


def test_a_capture_refuses_what_it_could_not_replay(staged):
    workspace, graphs = staged
    cache = small_cache(workspace, "cpu")
    graphs.capture = -3
    with pytest.raises(InputError, match="as a tensor on the device"):
        cache.append(0, *tokens(1, "cpu"))
    for allocate in (lambda: small_cache(workspace, "cpu"), lambda: cache.grow(batch=9)):
        with pytest.raises(InputError, match="being captured"):
            allocate()


def test_the_host_stops_counting_a_layer_that_a_graph_writes(staged):
    workspace, graphs = staged
    cache = small_cache(workspace, "cpu")
    graphs.capture = -4
    cache.append(0, *tokens(3, "cpu"), 3)
    graphs.capture = None
    graphs.finished.append(-4)
    with pytest.raises(InputError, match="only the device knows"):
        cache.append(0, *tokens(1, "cpu"))
    assert cache.append(0, *tokens(1, "cpu"), 4)[0].size(2) == 4


@pytest.mark.parametrize("end", [-5, 1, 9, 1 << 40])
def test_the_kernel_skips_a_counter_that_is_out_of_range(device, portable, end):
    kernels = opbuild.load_op("workspace", portable=portable).kernels
    guarded = torch.zeros(3, 2, 2, 2, 8, 8, device=device)
    kernels.append(guarded[1], *tokens(2, device), 0, torch.tensor([end], device=device))
    assert not guarded.any()
