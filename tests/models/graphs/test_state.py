"""Whatever changes in a model between two calls takes effect."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import opbuild
from opbuild.models import GraphRunner
from tests.models.graphs.test_runner import network, replayed

GAIN = 1.0


class Slotted:
    __slots__ = ("by",)


class Custom(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.options = {"scales": [1.0]}
        self.helper = Slotted()
        self.helper.by = 1.0
        self.array = np.ones(1)
        self.gate = nn.Parameter(torch.ones(1))

    def forward(self, x):
        scale = self.options["scales"][0] * self.helper.by * float(self.array[0]) * GAIN
        return x * scale * self.gate + self.shift


def square(device):
    torch.manual_seed(0)
    layers = nn.Linear(8, 8), nn.LeakyReLU(0.1), nn.Linear(8, 8), nn.LayerNorm(8)
    return nn.Sequential(*layers).to(device).eval()


def set_data(weight, data):
    weight.data = data


def move_to_end(model):
    model._modules["0"] = model._modules.pop("0")


def round_trip(model):
    model.half().float()


LIBRARY_CHANGES = {
    "values through .data": lambda m, _: m[0].weight.data.mul_(2),
    "new memory": lambda m, _: set_data(m[0].weight, m[0].weight.data * 2),
    "same memory, transposed": lambda m, _: set_data(m[0].weight, m[0].weight.data.t()),
    "new parameter": lambda m, _: setattr(m[0], "bias", nn.Parameter(m[0].bias + 1)),
    "no parameter": lambda m, _: setattr(m[0], "bias", None),
    "cast and back": lambda m, _: round_trip(m),
    "attribute": lambda m, _: setattr(m[1], "negative_slope", 0.7),
    "new submodule": lambda m, _: m.__setitem__(1, nn.Tanh()),
    "added submodule": lambda m, _: m.append(nn.Tanh()),
    "order": lambda m, _: move_to_end(m),
    "class": lambda m, _: setattr(m[1], "__class__", nn.Sigmoid),
    "instance forward": lambda m, _: setattr(m[1], "forward", torch.sin),
    "class forward": lambda _, patch: patch.setattr(nn.LeakyReLU, "forward", nn.Tanh.forward),
    "functional": lambda _, patch: patch.setattr(nn.functional, "leaky_relu", lambda x, *_: -x),
    "parametrization": lambda m, _: parametrize.register_parametrization(m[0], "bias", nn.Tanh()),
    "assigned state dict": lambda m, _: m.load_state_dict(
        {name: value + 0.1 for name, value in m.state_dict().items()}, assign=True
    ),
}
CUSTOM_CHANGES = {
    "nested list": lambda m, _: m.options["scales"].__setitem__(0, 3.0),
    "slot": lambda m, _: setattr(m.helper, "by", 3.0),
    "array": lambda m, _: m.array.fill(3),
    "class attribute": lambda _, patch: patch.setattr(Custom, "shift", 3.0),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 3.0),
}


def check_takes_effect(model, x, change):
    runner = GraphRunner(model)
    before = replayed(runner, x)
    change()
    expected = model(x)
    assert not torch.allclose(before, expected, rtol=0, atol=1e-5)
    assert_close(runner(x), expected, rtol=0, atol=1e-6)
    assert_close(replayed(runner, x), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("change", LIBRARY_CHANGES)
def test_a_change_to_stock_modules_takes_effect(graph_device, monkeypatch, change):
    model = square(graph_device)
    x = torch.randn(3, 8, device=graph_device)
    check_takes_effect(model, x, lambda: LIBRARY_CHANGES[change](model, monkeypatch))


@pytest.mark.parametrize("change", CUSTOM_CHANGES)
def test_a_change_to_what_custom_code_reads_takes_effect(graph_device, monkeypatch, change):
    model = Custom().to(graph_device)
    x = torch.randn(3, device=graph_device)
    check_takes_effect(model, x, lambda: CUSTOM_CHANGES[change](model, monkeypatch))


def test_a_parameter_replaced_by_an_equal_one_is_followed(graph_device):
    model, x = Custom().to(graph_device), torch.ones(2, device=graph_device)
    runner = GraphRunner(model)
    replayed(runner, x)
    model.gate = nn.Parameter(model.gate.clone())
    runner(x)
    model.gate.fill_(5)
    assert runner(x).tolist() == [5, 5]


def test_closures_and_watched_objects_are_followed(graph_device):
    by, hidden = 2, Custom().to(graph_device)
    reference = weakref.ref(hidden)
    runner = GraphRunner(lambda x: reference()(x) * by, watch=[hidden])
    x = torch.ones(1, device=graph_device)
    assert replayed(runner, x) == 2
    by = 3
    assert runner(x) == 3
    assert replayed(runner, x) == 3
    hidden.shift = 1.0
    assert runner(x) == 6


def test_random_changes_in_any_order_match_eager(graph_device):
    rng = random.Random(0)
    model = square(graph_device)
    runner = GraphRunner(model, max_graphs=4)
    changes = [
        lambda: setattr(model[1], "negative_slope", rng.choice([0.1, 0.5])),
        lambda: set_data(model[0].weight, model[0].weight.data.t()),
        lambda: model[2].bias.data.add_(0.1),
        lambda: set_data(model[2].weight, -model[2].weight.data),
        runner.release,
    ]
    for _ in range(400):
        if rng.random() < 0.15:
            rng.choice(changes)()
        x = torch.randn(rng.choice([1, 2]), 8, device=graph_device)
        assert_close(runner(x), model(x))
    assert runner.stats.replays > 100


def test_a_state_that_comes_back_finds_its_graph(graph_device):
    model, x = square(graph_device), torch.randn(3, 8, device=graph_device)
    runner = GraphRunner(model)
    for slope in [0.1, 0.5] * 4:
        model[1] = nn.LeakyReLU(slope)
        assert_close(runner(x), model(x))
    assert (runner.stats.captures, runner.stats.replays) == (2, 4)


def test_a_larger_embedding_never_meets_the_old_graph(graph_device):
    model = nn.Sequential(nn.Sequential(nn.Embedding(4, 2))).to(graph_device)
    runner = GraphRunner(model)
    replayed(runner, torch.tensor([3], device=graph_device))
    model[0][0] = nn.Embedding(100, 2).to(graph_device)
    assert_close(runner(torch.tensor([99], device=graph_device)), model[0][0].weight[99:])


def test_memory_freed_under_a_weight_is_never_read(graph_device):
    model, x = network(graph_device), torch.randn(3, 8, device=graph_device)
    runner = GraphRunner(model)
    replayed(runner, x)
    old = model[0].weight
    model[0].weight = nn.Parameter(old * 2)
    old.untyped_storage().resize_(0)
    opbuild.get_accelerator().empty_cache()
    assert_close(runner(x), model(x))


def test_moving_a_model_frees_its_old_weights_and_its_graphs(graph_device):
    model, x = network(graph_device), torch.randn(3, 8, device=graph_device)
    runner = GraphRunner(model)
    replayed(runner, x)
    memory = weakref.ref(model[0].weight.untyped_storage())
    model.double()
    assert (memory(), runner.stats.graphs) == (None, 0)


def test_a_dropped_runner_frees_its_graphs_without_the_collector(graph_device):
    runner = GraphRunner(network(graph_device))
    replayed(runner, torch.randn(3, 8, device=graph_device))
    graph = weakref.ref(next(iter(runner._recordings.values())).graph)
    gc.disable()
    try:
        del runner
        assert graph() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("calls_between_moves", [1, 4])
def test_weights_that_keep_moving_stop_being_captured(graph_device, calls_between_moves):
    model, x = network(graph_device), torch.randn(3, 8, device=graph_device)
    runner = GraphRunner(model)
    for _ in range(12):
        round_trip(model)
        for _ in range(calls_between_moves):
            assert_close(runner(x), model(x))
    assert runner.stats.captures <= (3 if calls_between_moves > 1 else 0)


@pytest.mark.parametrize("kind", ["module", "pre", "global"])
def test_a_hook_fires_on_every_call_and_graphs_return_when_it_goes(graph_device, kind):
    model, x = network(graph_device), torch.randn(3, 8, device=graph_device)
    runner, fired = GraphRunner(model), []
    replayed(runner, x)
    register = {
        "module": model[1].register_forward_hook,
        "pre": model[1].register_forward_pre_hook,
        "global": nn.modules.module.register_module_forward_hook,
    }[kind]
    with register(lambda module, *_: fired.append(module)):
        for _ in range(4):
            runner(x)
    assert fired.count(model[1]) == 4
    replayed(runner, x)
    assert runner.stats.captures == 1


def test_a_model_that_changes_itself_stays_eager_and_says_so(graph_device, caplog):
    class Counter(nn.Module):
        step = 0

        def forward(self, x):
            self.step = (self.step + 1) % 2
            return x + self.step

    runner, x = GraphRunner(Counter()), torch.zeros(1, device=graph_device)
    assert [runner(x).item() for _ in range(12)] == [1, 0] * 6
    assert ["changes its attributes" in record.message for record in caplog.records] == [True]
