"""The conformance kit passes sound back ends, and names the member at fault in wrong ones."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map

import opbuild
from opbuild import Accelerator, load_op
from opbuild.errors import InputError
from opbuild.plugin import builder_lookup, host
from opbuild.testing import AcceleratorConformance, check_names, run_checks, runner
from tests.plugin.backends import Recorder, Sound, altered


class TestCpu(AcceleratorConformance):
    accelerator = "cpu"


@pytest.mark.gpu
class TestCuda(AcceleratorConformance):
    accelerator = "cuda"


def test_a_sound_back_end_passes_every_check_and_every_member_is_tried(monkeypatch):
    tried, watch = set(), runner._Watched.__getattr__
    monkeypatch.setattr(
        runner._Watched, "__getattr__", lambda self, name: tried.add(name) or watch(self, name)
    )
    results = run_checks(Sound())
    assert [str(result) for result in results if result.status != "passed"] == []
    public = {name for name in vars(Accelerator) if not name.startswith("_")}
    checked_on_loading_or_by_others = {"priority", "interface_version", "device_module"}
    asked_first_or_of_a_copy = {"is_available", "unavailable_reason", "set_compile_backend"}
    assert public - tried == checked_on_loading_or_by_others | asked_first_or_of_a_copy


@contextlib.contextmanager
def stream_that_sticks(self, stream):
    before, host._thread.stream = host._thread.stream, stream or host._thread.stream
    yield
    host._thread.stream = before


@contextlib.contextmanager
def capture_that_runs(self, graph, pool=None, stream=None):
    self.capturing = True
    yield
    self.capturing = False


@contextlib.contextmanager
def capture_that_hides_errors(self, graph, pool=None, stream=None):
    with contextlib.suppress(Exception), Recorder(graph):
        yield


class NeverDone(host.Event):
    def query(self):
        return False


def raises(self, *args, **kwargs):
    raise OSError("the driver said no")


WRONG = [
    ("device", "is_available", lambda self: False),
    ("interface", "synchronize", lambda self: None),
    ("device", "synchronize", raises),
    ("device", "device_count", lambda self: 0),
    ("device", "device_name", lambda self, device_index=None: "sound:0"),
    ("device", "on_accelerator", lambda self, tensor: True),
    ("device", "use_host_timers", lambda self: None),
    ("device", "supported_dtypes", lambda self: [torch.float16]),
    ("device", "HalfTensor", property(lambda self: torch.FloatTensor)),
    ("device", "lazy_call", lambda self, callback: None),
    ("device", "set_compile_backend", lambda self, backend: None),
    ("device", "export_envs", lambda self: "NCCL"),
    ("random", "manual_seed", lambda self, seed: None),
    ("random", "initial_seed", lambda self: 0),
    ("random", "default_generator", lambda self, device_index=None: torch.Generator()),
    ("random", "get_rng_state", lambda self, device_index=None: torch.zeros(8)),
    ("random", "set_rng_state", lambda self, new_state, device_index=None: None),
    ("streams", "stream", lambda self, stream: contextlib.nullcontext()),
    ("streams", "stream", stream_that_sticks),
    ("streams", "Event", NeverDone),
    ("memory", "memory_allocated", lambda self, device_index=None: 0),
    ("memory", "max_memory_allocated", lambda self, device_index=None: host.memory_allocated()),
    ("memory", "reset_peak_memory_stats", lambda self, device_index=None: None),
    ("memory", "total_memory", lambda self, device_index=None: 80),
    ("memory", "available_memory", lambda self, device_index=None: 1 << 60),
    ("memory", "pin_memory", lambda self, tensor, align_bytes=1: tensor),
    ("graphs", "replay_graph", lambda self, graph: None),
    ("graphs", "is_capturing", lambda self: False),
    ("graphs.replay", "capture_to_graph", capture_that_runs),
    ("graphs.failure", "capture_to_graph", capture_that_hides_errors),
    ("builders", "op_builder_dir", lambda self: "no_such_package"),
]


@pytest.mark.parametrize(("group", "member", "wrong"), WRONG, ids=[row[1] for row in WRONG])
def test_a_wrong_member_is_named(monkeypatch, group, member, wrong):
    monkeypatch.setattr(host, "_thread", host._ThreadState())
    failed = [r for r in run_checks(altered(**{member: wrong}), [group]) if r.status == "failed"]
    assert failed, "the kit passed it"
    assert failed[0].member == member, failed[0]


def with_op(name, **replaced):
    """A back end whose op is the portable one, but for methods wrapped by `replaced`."""
    op = load_op(name, portable=True)
    for method, wrapper in replaced.items():
        setattr(op, method, wrapper(getattr(op, method)))
    builder = type("WrongBuilder", (), {"load": lambda self: op})

    def create_op_builder(self, wanted):
        return builder() if wanted == name else Sound().create_op_builder(wanted)

    return altered(create_op_builder=create_op_builder)


def dropping(argument):
    return lambda right: (
        lambda **call: right(**{**call, argument: None if argument != "causal" else False})
    )


WRONG_ATTENTION = {
    "a boolean mask": dropping("mask"),
    "a causal mask": dropping("causal"),
    "a large scale": dropping("scale"),
    "an empty row": lambda right: lambda **call: (out := right(**call)).where(out != 0, torch.nan),
    "is allowed": lambda right: lambda **call: right(**call) * 1.001,
    "float16": lambda right: lambda **call: right(**call).float(),
    "every option": lambda right: lambda **call: right(**{**call, "softcap": None}),
    "gradients of a causal call": lambda right: (
        lambda q, **call: right(q=q + (q - q.detach()), **call)
    ),
    "wrote to its q": lambda right: lambda **call: call["q"].copy_(right(**call)),
}


@pytest.mark.parametrize("symptom", WRONG_ATTENTION)
def test_a_wrong_attention_kernel_is_named_with_the_call_that_shows_it(symptom):
    wrong = with_op("attention", attention=WRONG_ATTENTION[symptom])
    (result,) = run_checks(wrong, ["ops.attention"])
    assert (result.status, result.member) == ("failed", "WrongBuilder")
    assert symptom in result.detail


def skewed(right):
    return lambda *args, **kwargs: tree_map(lambda t: t * 1.01, right(*args, **kwargs))


@pytest.mark.parametrize(
    ("name", "method"),
    [("inference", method) for method in ("linear", "dequantize", "split_heads", "rotate_append")]
    + [("diffusion_transformer", method) for method in ("norms", "linears", "modulations")]
    + [
        ("spatial_inference", method)
        for method in (
            "group_norm", "layer_norm", "add_layer_norm", "activation", "bias_add",
            "upsample_nearest", "timestep_embedding", "linear", "linears", "conv2d",
        )
    ],
)  # fmt: skip
def test_a_method_that_is_one_percent_off_is_named(name, method):
    (result,) = run_checks(with_op(name, **{method: skewed}), [f"ops.{name}"])
    assert (result.status, result.member) == ("failed", "WrongBuilder")
    assert f"for {method}" in result.detail


def test_scratch_tensors_that_overlap_are_caught():
    arena = torch.zeros(3, 33)
    wrong = with_op("workspace", scratch=lambda _: lambda shape, *rest: arena[: shape[0]])
    (result,) = run_checks(wrong, ["ops.workspace"])
    assert (result.member, "scratch" in result.detail) == ("WrongBuilder", True)


def test_every_built_in_op_has_a_check():
    assert sorted(check_names("ops")) == sorted(
        f"ops.{e.name}" for e in builder_lookup.portable_entries()
    )


def test_what_a_back_end_declares_it_lacks_is_skipped_and_said():
    modest = altered(lacks=("graphs", "random"), create_graph=raises, manual_seed=raises)
    results = run_checks(modest, ["graphs", "random"])
    assert {(result.status, result.detail) for result in results} == {
        ("skipped", "it declares that it lacks graphs"),
        ("skipped", "it declares that it lacks random"),
    }


def test_the_kit_leaves_the_choice_and_the_generator_as_they_were():
    chosen, state = opbuild.get_accelerator(), torch.get_rng_state()
    run_checks(Sound(), ["random"])
    assert opbuild.get_accelerator() is chosen
    assert torch.get_rng_state().equal(state)


def test_an_unknown_check_is_refused():
    with pytest.raises(InputError, match="Groups: interface"):
        check_names(["opps"])


def test_under_pytest_a_wrong_back_end_fails_and_an_absent_one_skips():
    run = AcceleratorConformance.test_conforms
    with pytest.raises(AssertionError, match="device_count"):
        run(SimpleNamespace(accelerator=altered(device_count=lambda self: 0)), "device.identity")
    with pytest.raises(pytest.skip.Exception, match="not available"):
        run(
            SimpleNamespace(accelerator=altered(is_available=lambda self: False)), "device.identity"
        )
