"""The graph helpers, each without the fault of its namesake in DeepSpeed."""

import csv
import logging
import operator

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.shape_prop import ShapeProp

from opbuild import deepcompile as dc
from opbuild.errors import InputError

aten = torch.ops.aten


def viewing(x):
    doubled = x * 2
    halves = doubled.transpose(0, 1).split(2)
    doubled.unsqueeze(0)  # a view that nothing reads
    return halves[0].sin() + 1


@pytest.fixture
def traced():
    module = make_fx(viewing, tracing_mode="fake")(torch.ones(8, 4))
    return module, {node.name: node for node in module.graph.nodes}


def test_the_handle_is_loaded_once():
    assert dc.is_deepcompile_supported()
    assert dc.get_deepcompile_handle() is dc.get_deepcompile_handle()
    assert dc.is_backend_inductor("inductor") and not dc.is_backend_inductor("eager")


def test_no_copy_ops_are_all_views_and_only_views():
    found = dc.get_no_copy_ops()
    views = (aten.transpose.int, aten.split.Tensor, aten._unsafe_view.default, aten.t.default)
    assert found.issuperset(views)
    assert found.isdisjoint((aten.clone.default, aten.mm.default, aten.view_copy.default))


def test_last_uses_are_followed_through_views(traced):
    module, nodes = traced
    last, freed = dc.get_last_uses(module.graph)
    assert last[nodes["mul"]] is last[nodes["transpose"]] is nodes["sin"]
    assert nodes["unsqueeze"] not in last
    assert [node.name for node in freed[nodes["sin"]]] == ["mul", "transpose", "split", "getitem"]


def test_real_uses_skip_views_and_the_output(traced):
    module, nodes = traced
    uses = dc.get_real_uses(module.graph)
    assert (uses[nodes["mul"]], uses[nodes["add"]]) == ([nodes["sin"]], [])


@pytest.mark.parametrize("tracer", ["aten", "python"])
def test_live_bytes_count_a_view_once_and_inputs_at_the_peak(traced, tmp_path, tracer):
    module = traced[0]
    if tracer == "python":
        module = symbolic_trace(viewing)
        ShapeProp(module).propagate(torch.ones(8, 4))
    dc.count_inflight_values(module.graph, tmp_path / "live.csv")
    with open(tmp_path / "live.csv", newline="") as file:
        rows = {row["Node"]: row for row in csv.DictReader(file)}
    live = [
        int(rows[name]["inflight_size"]) for name in ("mul", "transpose", "sin", "add", "output")
    ]
    assert live == [256, 128, 192, 128, 64]
    assert (rows["transpose"]["tensor_size"], rows["mul"]["node_to_last_use"]) == ("0", "sin")
    assert rows["add"]["inflight_size_in_output"] == "64"


def test_nodes_are_found_and_classified():
    dc.get_deepcompile_handle()
    graph = Graph()
    weight, saved, tangent = map(graph.placeholder, ("weight", "saved", "tangent"))
    release = graph.call_function(torch.ops.dc.release_param.default, (weight, weight))
    release.meta["comm"] = True
    kinds = (aten.lt.Scalar, aten.sym_size.int, operator.getitem, aten.mm.default)
    nodes = [graph.call_function(kind, (saved, 0)) for kind in kinds]
    assert dc.get_input_nodes(graph) == [weight, saved, tangent]
    assert dc.get_param_nodes(graph, [(2, 70, ()), (0, 71, ())]) == [tangent, weight]
    assert dc.get_activation_node_names(graph, [weight], ["weight", "saved", "loss"]) == ["saved"]
    assert [dc.exclude_from_act_offload(node) for node in nodes] == [True, True, True, False]
    assert dc.is_release_node(release) and dc.is_comm_op(release)
    assert not dc.is_release_node(nodes[0]) and not dc.is_comm_op(nodes[0])
    assert [dc.get_index_by_graph_id([(7, True), (9, False)], i) for i in (9, 1)] == [1, -1]
    with pytest.raises(InputError, match="3 inputs"):
        dc.get_param_nodes(graph, [(3, 0)])


def test_every_dtype_has_a_size():
    for dtype in (torch.bfloat16, torch.int32, torch.bool, torch.float8_e4m3fn, torch.complex64):
        tensor = torch.empty(3, 5, dtype=dtype)
        assert dc.dtype_to_elem_size(dtype) == tensor.element_size()
        assert dc.tensor_meta_size((tensor, None, [tensor])) == 2 * tensor.nbytes
    with pytest.raises(InputError):
        dc.dtype_to_elem_size("float32")


def test_fake_tensors_become_real_with_their_strides(device):
    with FakeTensorMode():
        fakes = {"x": [torch.empty(6, 8).t()[1::2], 3], "ids": torch.empty(4, dtype=torch.int32)}
    real = dc.materialize_fake(fakes, device)
    x, fake = real["x"][0], fakes["x"][0]
    assert (x.shape, x.stride(), x.device.type) == (fake.shape, fake.stride(), device)
    assert x.std() > 0 and not real["ids"].any() and real["x"][1] == 3


def test_saved_values_come_back_and_overwrites_are_freed(device):
    helper = dc.NodeValueOffloadHelper(device)
    value = (torch.arange(4.0, device=device), {"n": 2})
    helper.save("a", value, offload=True)
    assert helper.get_offloaded_value("a")[0].is_cpu
    torch.testing.assert_close(helper.load("a"), value)
    old = torch.multiprocessing.reductions.StorageWeakRef(
        helper.get_offloaded_value("a")[0].untyped_storage()
    )
    del value
    helper.save("a", 5, offload=False)
    assert helper.load("a") == 5 and old.expired()
    helper.clear()
    assert not helper.has_value("a")
    with pytest.raises(InputError, match="No value"):
        helper.load("a")


def test_arguments_are_offloaded_except_views_and_shards(device):
    model = dc.shard(torch.nn.Linear(2, 2))
    base, other = torch.randn(4, device=device), torch.randn(4, device=device)
    arguments = [base, 3, other[1:], next(model.parameters())]
    expected = base.clone()
    helper = dc.TensorOffloadHelper()
    for argument in arguments:
        helper.offload(argument)
    assert [arguments[i].device.type for i in (0, 2, 3)] == ["cpu", device, device]
    copies = helper.reload(in_place=False)
    assert base.is_cpu and torch.equal(copies[0], expected)
    assert [a is b for a, b in zip(copies, arguments, strict=True)] == [False, True, True, True]
    assert all(map(operator.is_, helper.reload(in_place=True), arguments))
    assert torch.equal(base, expected)


def test_memory_is_logged_after_each_node_without_a_process_group(traced, caplog):
    module = traced[0]
    dc.add_mem_profile_nodes(module.graph, "fwd")
    module.recompile()
    with caplog.at_level(logging.INFO, "opbuild.deepcompile"):
        torch.testing.assert_close(module(torch.ones(8, 4)), viewing(torch.ones(8, 4)))
        dc.log_rank0("hidden")
        dc.log_rank0("100%", enable=True)
    assert caplog.messages[0].startswith("fwd mul: allocated ")
    assert caplog.messages[-2].startswith("fwd add: ") and caplog.messages[-1] == "100%"
