"""The runner's keys, copies, eviction and fallbacks."""

import collections
import copy
import dataclasses
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import opbuild
from opbuild.errors import InputError
from opbuild.models import GraphRunner
from opbuild.models.graphs import recording

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    label: str = "box"


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)).to(device).eval()


def replayed(runner, *args, **kwargs):
    """Call until a graph serves the call, and return that result."""
    before = runner.stats.replays
    for _ in range(70):
        result = runner(*args, **kwargs)
        if runner.stats.replays > before:
            return result
    raise AssertionError(f"never replayed: {runner.stats}")


def test_a_call_runs_eagerly_then_is_captured_then_replays(graph_device):
    model = network(graph_device)
    runner = GraphRunner(model)
    for x in torch.randn(5, 3, 8, device=graph_device):
        assert_close(runner(x), model(x))
    stats = runner.stats
    assert (stats.eager_calls, stats.captures, stats.replays, stats.graphs) == (1, 1, 3, 1)


def test_without_graphs_it_calls_straight_through(caplog):
    model = network("cpu")
    runner, x = GraphRunner(model), torch.randn(3, 8)
    with torch.no_grad():
        for _ in range(4):
            assert_close(runner(x), model(x))
    assert runner.stats.eager_calls == 4
    assert not caplog.records


def test_outputs_and_arguments_stay_the_callers_own(graph_device):
    runner = GraphRunner(lambda x: (x * 2, x))
    inputs = [torch.full((4,), float(i), device=graph_device) for i in range(6)]
    outputs = [runner(x) for x in inputs]
    for i, (x, (doubled, same)) in enumerate(zip(inputs, outputs, strict=True)):
        assert (x.tolist(), doubled.tolist(), same.tolist()) == ([i] * 4, [2 * i] * 4, [i] * 4)
    assert runner.stats.replays == 4


def test_shape_stride_and_dtype_each_get_their_own_graph(graph_device):
    def function(x):
        return x * 2 + x.stride(0)

    runner = GraphRunner(function)
    forms = [
        lambda x: x,
        lambda x: x.t(),
        lambda x: x[:2],
        lambda x: x[:, 1::2],
        lambda x: x[:1].expand(4, 4),
        lambda x: x.double(),
        lambda x: x[0].unfold(0, 2, 1),
        lambda x: x[:0],
    ]
    for _ in range(4):
        for form in forms:
            x = form(torch.randn(4, 4, device=graph_device))
            assert_close(runner(x), function(x))
    assert (runner.stats.captures, runner.stats.replays) == (len(forms), 2 * len(forms))


def test_values_that_are_equal_but_not_alike_do_not_share_a_graph(graph_device):
    runner = GraphRunner(lambda x, by: 1 / (x * by) if by == 0 else x * by)
    x = torch.ones(2, dtype=torch.int32, device=graph_device)
    assert replayed(runner, x, 1).dtype == torch.int32
    assert replayed(runner, x, 1.0).dtype == torch.float32
    assert replayed(runner, x, 0.0)[0] == float("inf")
    assert replayed(runner, x, -0.0)[0] == -float("inf")


def test_nested_arguments_arrive_and_results_keep_their_classes(graph_device):
    def function(pair, *, options):
        total = pair.first + pair.second[0] * options["scale"] + options["box"].value
        return {"box": Box(total, options["box"].label), "top": total.max(0), "n": [None, 3]}

    runner = GraphRunner(function)
    for scale in (2, 2, 2, 3, 3, 3, 2):
        a, b, c = torch.randn(3, 4, device=graph_device)
        result = runner(Pair(a, [b]), options={"scale": scale, "box": Box(c, "mine")})
        assert_close(result["box"].value, a + b * scale + c)
        assert_close(result["top"].values, (a + b * scale + c).max())
        assert (type(result["box"]), result["box"].label, result["n"]) == (Box, "mine", [None, 3])
    assert runner.stats.replays == 3


def test_one_tensor_passed_twice_is_not_confused_with_two(graph_device):
    runner = GraphRunner(lambda a, b: a + 1 if a is b else a - b)
    a, b = torch.randn(2, 4, device=graph_device)
    assert_close(replayed(runner, a, a), a + 1)
    assert_close(replayed(runner, a, b), a - b)


def test_the_least_recently_used_graph_is_evicted(graph_device):
    runner = GraphRunner(torch.neg, max_graphs=2)
    a, b, c = (torch.randn(n, device=graph_device) for n in (1, 2, 3))
    for x in (a, b, a, c):
        replayed(runner, x)
    assert (runner.stats.graphs, runner.stats.captures) == (2, 3)
    eager = runner.stats.eager_calls
    runner(a), runner(c)
    assert runner.stats.eager_calls == eager
    assert_close(runner(b), -b)
    assert runner.stats.eager_calls == eager + 1


def test_more_shapes_than_graphs_do_not_cost_a_capture_a_call(graph_device):
    runner = GraphRunner(torch.neg, max_graphs=2)
    for size in [1, 2, 3, 4, 5] * 40:
        x = torch.randn(size, device=graph_device)
        assert_close(runner(x), -x)
    assert runner.stats.captures <= 20


def test_ever_larger_shapes_do_not_pile_up_in_the_pool(graph_device, monkeypatch):
    unit = 8 << 20 if graph_device == "cuda" else 1 << 10
    monkeypatch.setattr(recording, "_POOL_SLACK", 0)
    accelerator = opbuild.get_accelerator()
    runner = GraphRunner(lambda x, n: (x.expand(n * unit) + 1).amax())
    x = torch.zeros(1, dtype=torch.uint8, device=graph_device)
    replayed(runner, x, 1)
    gc.collect()
    accelerator.empty_cache()
    start = accelerator.memory_reserved()
    for n in range(10, 30):
        for _ in range(20):
            assert runner(x, n) == 1
        accelerator.empty_cache()
        assert accelerator.memory_reserved() - start < 3.5 * n * unit
    assert runner.stats.replays > 300


def test_release_frees_the_memory_and_leaves_every_runner_working(graph_device):
    accelerator = opbuild.get_accelerator()
    big, other = GraphRunner(lambda x: (x.expand(1 << 22) + 1).sum()), GraphRunner(torch.neg)
    x = torch.ones(1, device=graph_device)
    replayed(other, x), replayed(big, x)
    accelerator.empty_cache()
    held = accelerator.memory_reserved()
    big.release()
    assert big.stats.graphs == 0
    assert accelerator.memory_reserved() <= held - (4 << 22)
    assert (replayed(other, x), replayed(big, x)) == (-1, 2 << 22)


def test_a_failed_capture_warns_once_and_leaves_the_device_usable(graph_device, caplog):
    runner = GraphRunner(lambda x: x * x.sum().item())
    for value in range(5):
        x = torch.full((2,), float(value), device=graph_device)
        assert runner(x).tolist() == [2 * value**2] * 2
    assert ["capture failed" in record.message for record in caplog.records] == [True]
    assert torch.randn(4, device=graph_device).isfinite().all()
    assert_close(replayed(GraphRunner(torch.neg), x), -x)


@pytest.mark.parametrize(
    ("function", "extra", "reason"),
    [
        (lambda x, _: x + 1, object(), "arguments include a builtins.object"),
        (lambda x, _: iter([x + 1]), None, "results include a builtins.list_iterator"),
    ],
)
def test_what_cannot_be_followed_runs_eagerly(graph_device, caplog, function, extra, reason):
    runner = GraphRunner(function)
    for value in range(4):
        assert next(iter(runner(torch.full((1,), value, device=graph_device), extra))) == value + 1
    assert [reason in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_to_arguments_reach_the_caller(graph_device, mode):
    writer, popper = GraphRunner(lambda x: x.add_(1) * 2), GraphRunner(lambda xs: xs.pop() + 1)
    with mode():
        x = torch.zeros(2, device=graph_device)
        for step in range(1, 6):
            assert writer(x).tolist() == [2 * step] * 2
            assert x.tolist() == [step] * 2
            stack = [x, x * 2]
            assert popper(stack).tolist() == [2 * step + 1] * 2
            assert len(stack) == 1


def test_an_error_is_the_functions_own_and_spoils_nothing(graph_device):
    model = network(graph_device)
    runner, x = GraphRunner(model), torch.randn(3, 8, device=graph_device)
    replayed(runner, x)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            runner(x.t())
    assert_close(replayed(runner, x), model(x))


def test_a_call_that_needs_gradients_gets_them(graph_device):
    model = network(graph_device).requires_grad_(False)
    runner, x = GraphRunner(model), torch.randn(3, 8, device=graph_device)
    with torch.enable_grad():
        replayed(runner, x)
        for leaf in (x, model[0].weight):
            leaf.requires_grad_(True)
            for _ in range(3):
                expected = torch.autograd.grad(model(x).sum(), leaf)
                assert_close(torch.autograd.grad(runner(x).sum(), leaf), expected)
            leaf.requires_grad_(False)


def test_modes_may_change_between_calls(graph_device):
    model = network(graph_device)
    runner, x = GraphRunner(model), torch.randn(3, 8, device=graph_device)
    with torch.inference_mode():
        assert_close(replayed(runner, x.clone()), model(x))
    assert not replayed(runner, x).is_inference()
    model.requires_grad_(True)
    for _ in range(2):
        with torch.autocast(graph_device, dtype=torch.bfloat16):
            assert_close(replayed(runner, x), model(x))
        model[0].weight.mul_(2)
    assert replayed(runner, x).dtype == torch.float32
    with FlopCounterMode(display=False) as counter:
        runner(x)
    assert counter.get_total_flops() == 2 * 2 * 3 * 8 * 16


def test_random_numbers_follow_the_eager_sequence(graph_device):
    model = nn.Sequential(nn.Dropout(0.5))
    x = torch.ones(64, device=graph_device)

    def sequence(call):
        torch.manual_seed(0)
        outputs = []
        for model[0].p in (0.5, 0.5, 0.5, 0.5, 0.2, 0.5):
            outputs.append(call(x))
        return outputs

    runner = GraphRunner(model)
    assert_close(sequence(runner), sequence(model))
    assert runner.stats.replays == 3


def test_each_call_updates_a_buffer_once(graph_device):
    model = nn.Sequential(nn.BatchNorm1d(4)).to(graph_device)
    twin, runner = copy.deepcopy(model), GraphRunner(model)
    for eps in (0.1, 0.1, 0.1, 0.1, 0.2, 0.1):
        model[0].eps = twin[0].eps = eps
        x = torch.randn(5, 4, device=graph_device)
        assert_close(runner(x), twin(x))
    assert_close(model.state_dict(), twin.state_dict())
    assert runner.stats.replays == 3


def test_threads_on_their_own_streams_get_their_own_results(graph_device):
    accelerator = opbuild.get_accelerator()
    model = network(graph_device)
    runners = [GraphRunner(model), GraphRunner(lambda x: model(x) + 0)]
    inputs = torch.randn(4, 40, 512, 8, device=graph_device)
    expected = model(inputs)
    accelerator.synchronize()

    def work(thread):
        choose = random.Random(thread).choice
        stream = accelerator.Stream()
        with torch.no_grad(), accelerator.stream(stream):
            outputs = torch.stack([choose(runners)(x) for x in inputs[thread]])
        stream.synchronize()
        return outputs

    with ThreadPoolExecutor(4) as pool:
        assert_close(torch.stack(list(pool.map(work, range(4)))), expected)
    assert sum(runner.stats.replays for runner in runners) > 100


@pytest.mark.gpu
def test_a_second_stream_waits_for_the_first_ones_replay():
    runner = GraphRunner(lambda x: x * 2)
    inputs = torch.randn(2, 1 << 20, device="cuda")
    replayed(runner, inputs[0])
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(first):
        torch.cuda._sleep(200_000_000)
        early = runner(inputs[0])
        finished = first.record_event()
    with torch.cuda.stream(second):
        late = runner(inputs[1])
    second.synchronize()
    assert finished.query()
    assert_close((early, late), tuple(inputs * 2))


@pytest.mark.gpu
def test_a_graph_outlives_the_clearing_of_cublas_workspaces():
    # A long inner dimension makes cuBLAS split it, and sum the parts in its workspace.
    runner, other = GraphRunner(lambda x: x.t() @ x), GraphRunner(torch.mm)
    x = torch.randn(1 << 16, 128, dtype=torch.bfloat16, device="cuda")
    replayed(other, x.t(), x)
    other.release()
    expected = replayed(runner, x)
    torch._C._cuda_clearCublasWorkspaces()  # As torch.compile's "reduce-overhead" does.
    torch.cuda.empty_cache()
    assert torch.equal(runner(x), expected)
    bystanders = [torch.zeros(8 << 20, device="cuda") for _ in range(8)]
    assert torch.equal(runner(x), expected)
    assert not any(each.any() for each in bystanders)


def test_a_runner_inside_another_capture_is_part_of_it(graph_device):
    accelerator = opbuild.get_accelerator()
    model = network(graph_device)
    inner = GraphRunner(model)
    outer = GraphRunner(lambda x: inner(x) + 1)
    x = torch.randn(3, 8, device=graph_device)
    replayed(inner, x)
    replayed(outer, x)
    model[0].weight.data = model[0].weight.data * 2
    assert_close(replayed(outer, x), model(x) + 1)

    graph = accelerator.create_graph()
    with accelerator.capture_to_graph(graph):
        y = inner(x)
    x.mul_(2)
    accelerator.replay_graph(graph)
    assert_close(y, model(x))


def test_a_copy_has_its_own_weights_and_graphs(graph_device):
    model = network(graph_device)
    runner, x = GraphRunner(model), torch.randn(3, 8, device=graph_device)
    before = replayed(runner, x)
    twin = copy.deepcopy(runner)
    model[2].bias.add_(1)
    assert_close((replayed(twin, x), replayed(runner, x)), (before, before + 1))


def test_it_traces_under_torch_compile(graph_device):
    model = network(graph_device)
    runner, x = GraphRunner(model), torch.randn(3, 8, device=graph_device)
    compiled = torch.compile(lambda x: runner(x) + 1, backend="eager", fullgraph=True)
    assert_close(compiled(x), model(x) + 1)


@pytest.mark.parametrize("arguments", [{"function": 3}, {"function": abs, "max_graphs": 0}])
def test_bad_settings_are_refused_by_name(arguments):
    with pytest.raises(InputError, match=r"got (int|0)"):
        GraphRunner(**arguments)
