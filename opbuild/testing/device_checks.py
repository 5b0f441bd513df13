"""Checks of the interface's shape, devices, types, tools and random numbers."""

from __future__ import annotations

import copy
import inspect

import torch

from opbuild.plugin.accelerator import Accelerator
from opbuild.testing.verdicts import Failed, blaming, expect, expect_equal, require

__all__: list[str] = []

_TRAITS = (
    "is_synchronized_device",
    "use_host_timers",
    "resolves_data_dependency",
    "handles_memory_backpressure",
    "is_triton_supported",
)
_OTHERWISE_IN_DEEPSPEED = ("default_generator", "device", "pin_memory")
_TENSOR_TYPES = {
    "BFloat16Tensor": torch.bfloat16,
    "ByteTensor": torch.uint8,
    "DoubleTensor": torch.float64,
    "FloatTensor": torch.float32,
    "HalfTensor": torch.float16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
}


def _unwatched(a: Accelerator) -> Accelerator:
    subject: Accelerator = getattr(a, "__wrapped__", a)
    return subject


def signatures(a: Accelerator) -> None:
    """An override takes the arguments of the member that it replaces."""
    for member, default in vars(Accelerator).items():
        if member.startswith("_") or not inspect.isfunction(default):
            continue
        promised = list(inspect.signature(default).parameters.values())[1:]
        required = [p for p in promised if p.default is p.empty]
        optional = {p.name: p for p in promised if p.default is not p.empty}
        try:
            actual = inspect.signature(getattr(_unwatched(a), member))
        except ValueError:  # Native functions need not have one.
            continue
        try:
            actual.bind(*promised)
            if not (a._written_for_deepspeed and member in _OTHERWISE_IN_DEEPSPEED):
                actual.bind(*required)
                actual.bind(*required, **optional)
        except TypeError as error:
            takes = ", ".join(p.name + ("" if p in required else "=...") for p in promised)
            raise Failed(member, f"must take ({takes}), but {error}") from error


def identity(a: Accelerator) -> str:
    """Names, counts and traits agree with each other and with torch."""
    count, index = a.device_count(), a.current_device()
    expect(type(count) is int and count >= 1, "device_count", f"gave {count!r}, though available")
    expect(index in range(count), "current_device", f"gave {index!r}, with {count} devices")
    for member, name in (
        ("device_name", a.device_name()),
        ("device_name", a.device_name(index)),
        ("current_device_name", a.current_device_name()),
    ):
        expect(isinstance(name, str), member, f"gave {name!r}, not a string")
        with blaming(member):
            tensor = torch.ones(2, device=name)
        expect_equal(tensor.device.type, a.device_type, member, "as the device's type")
        expect_equal(tensor.device.index or 0, 0 if a.device_type == "cpu" else index, member)
    expect(a.on_accelerator(tensor), "on_accelerator", "denies a tensor on its own device")
    foreign = torch.empty(2, device="meta" if a.device_type == "cpu" else "cpu")
    expect(not a.on_accelerator(foreign), "on_accelerator", f"claims a {foreign.device} tensor")
    for member in _TRAITS:
        value = getattr(a, member)()
        expect(isinstance(value, bool), member, f"gave {value!r}, not a bool")
    a.synchronize()
    a.synchronize(index)
    return f"{count} {a.device_type} device{'s' * (count > 1)}"


def switching(a: Accelerator) -> None:
    """Every device can be made current, for good or for a block."""
    first = a.current_device()
    try:
        for index in range(a.device_count()):
            with blaming("device"), a.device(index):
                expect_equal(a.current_device(), index, "device", "as the device in its block")
            expect_equal(a.current_device(), first, "device", "as the device after its block")
            a.set_device(index)
            expect_equal(a.current_device(), index, "set_device", "as the current device")
            a.set_device(first)
    finally:
        a.set_device(first)


def dtypes(a: Accelerator) -> str:
    """The claimed types compute, and each tensor constructor makes its type."""
    claimed, device = a.supported_dtypes(), a.current_device_name()
    expect(torch.float32 in claimed, "supported_dtypes", f"gave {claimed}, without float32")
    for member, half in (("is_fp16_supported", torch.half), ("is_bf16_supported", torch.bfloat16)):
        expect_equal(getattr(a, member)(), half in claimed, member, "as supported_dtypes has it")
    for dtype in claimed:
        with blaming("supported_dtypes"):
            x = torch.tensor([[1, 2], [3, 4]], dtype=dtype, device=device)
            expect_equal((x @ x).tolist(), [[7, 10], [15, 22]], "supported_dtypes", f"in {dtype}")
    for member, dtype in _TENSOR_TYPES.items():
        if dtype in claimed or not dtype.is_floating_point or a.device_type == "cpu":
            with blaming(member):
                made = getattr(a, member)([1, 2])
            wanted = (dtype, a.device_type, [1, 2])
            expect_equal((made.dtype, made.device.type, made.tolist()), wanted, member)
    expect(hasattr(a.amp(), "autocast"), "amp", "gave something without autocast")
    return ", ".join(str(dtype).removeprefix("torch.") for dtype in claimed)


def tools(a: Accelerator) -> None:
    """Ranges nest, lazy calls run, and the compile back end is validated."""
    for name in ("outer", "inner"):
        a.range_push(name)
    a.range_pop()
    a.range_pop()
    calls: list[None] = []
    a.lazy_call(lambda: calls.append(None))
    torch.ones(1, device=a.current_device_name())
    expect_equal(len(calls), 1, "lazy_call", "as the number of calls once the device was in use")
    known = torch.compiler.list_backends(exclude_tags=())
    backend = a.get_compile_backend()
    expect(backend in known, "get_compile_backend", f"gave {backend!r}, which torch does not know")
    spare = copy.copy(_unwatched(a))
    try:
        spare.set_compile_backend("no such back end")
    except ValueError:
        expect_equal(spare.get_compile_backend(), backend, "set_compile_backend", "after a refusal")
    else:
        raise Failed("set_compile_backend", "took an unknown name without a ValueError")
    with blaming("set_compile_backend"):
        spare.set_compile_backend("eager")
    expect_equal(spare.get_compile_backend(), "eager", "set_compile_backend")


def launching(a: Accelerator) -> None:
    """A launcher gets lists of variables, and device lists in them."""
    for member in ("export_envs", "visible_devices_envs"):
        names = getattr(a, member)()
        sound = isinstance(names, list) and all(isinstance(name, str) for name in names)
        expect(sound, member, f"gave {names!r}, not a list of strings")
    env = {"KEPT": "1"}
    a.set_visible_devices_envs(env, [0, 2])
    wanted = {"KEPT": "1", **dict.fromkeys(a.visible_devices_envs(), "0,2")}
    expect_equal(env, wanted, "set_visible_devices_envs")
    backend = a.communication_backend_name()
    expect(backend and isinstance(backend, str), "communication_backend_name", f"gave {backend!r}")


def _draw(a: Accelerator, generator: torch.Generator | None = None) -> list[float]:
    return torch.rand(8, device=a.current_device_name(), generator=generator).tolist()


def seeds(a: Accelerator) -> None:
    """A seed decides the numbers that follow."""
    require(a, "random")
    for member in ("manual_seed", "manual_seed_all"):
        draws = []
        for seed in (11, 11, 12):
            getattr(a, member)(seed)
            draws.append(_draw(a))
        expect(draws[0] == draws[1], member, "the same seed gave different numbers")
        expect(draws[0] != draws[2], member, "different seeds gave the same numbers")
        expect_equal(a.initial_seed(), 12, "initial_seed", f"after {member}(12)")
    a.manual_seed(11)
    generator = a.default_generator(a.current_device())
    with blaming("default_generator"):
        same = _draw(a, generator) == draws[0]
    expect(same, "default_generator", "is not the generator that manual_seed seeds")
    expect(hasattr(a.random(), "fork_rng"), "random", "gave something other than torch.random")


def random_state(a: Accelerator) -> None:
    """A saved state replays the numbers that followed it."""
    require(a, "random")
    for where in ((), (a.current_device(),)):
        state = a.get_rng_state(*where)
        expect(isinstance(state, torch.Tensor), "get_rng_state", f"gave {state!r}, not a tensor")
        saved, first = state.clone(), _draw(a)
        expect(state.equal(saved), "get_rng_state", "gave a state that changed afterwards")
        expect(not a.get_rng_state(*where).equal(state), "get_rng_state", "ignores a draw")
        a.set_rng_state(state, *where)
        expect(_draw(a) == first, "set_rng_state", "a restored state gave different numbers")
