"""One call of a transformer, and the work that its blocks share."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from opbuild.models.fused.forward import is_untouched, wraps_stock
from opbuild.models.fused.layers import Module
from opbuild.models.fused.ops import TRANSFORMER, are_plain, build_in_parallel, transformer_op
from opbuild.models.fused.trial import on_trial
from opbuild.models.graphs.tree import NotCapturableError, flatten

if TYPE_CHECKING:
    from opbuild.ops.transformer import DiffusionTransformer

DISPATCH = "diffusers.models.attention_dispatch"
_LIBRARIES = ("torch.", "diffusers.", "peft.")
# With more values than this in a hidden state, the device is the slower by far, so a graph saves
# next to nothing. It would keep a dozen such tensors, and its arguments, while the VAE decodes.
_MAX_GRAPHED = 1 << 24
_Result = TypeVar("_Result")


class Step:
    def __init__(self, model: Module) -> None:
        self.modules: list[Module] = []
        """All of the model's, once it is known that only the libraries' code runs in this call."""
        self.results: dict[object, Any] = {}
        self._model, self._blocks = model, 0

    def enter_block(self) -> None:
        self._blocks += 1
        # By the second block, the device has work to do while the host looks.
        if self._blocks == 2:
            self.modules = _plain_modules(self._model)


def _plain_modules(model: Module) -> list[Module]:
    """Its modules, or none if other code could change a tensor, fetch a weight or skip a block."""
    found = [*model._modules.values()]
    for module in found:
        if module is not None:
            found += module._modules.values()
            processor = vars(module).get("processor", module)
            if not (
                is_untouched(module)
                and type(module).__module__.startswith(_LIBRARIES)
                and type(processor).__module__.startswith(_LIBRARIES)
            ):
                return []
    return [module for module in found if module is not None]


_current: ContextVar[Step | None] = ContextVar("step", default=None)


def plain_step() -> Step | None:
    """The running step, if its blocks may share their work."""
    step = _current.get()
    return step if step is not None and step.modules else None


def once(make: Callable[..., _Result], *arguments: object) -> _Result:
    """`make(*arguments)`, which later blocks of the step reuse if they pass the same objects."""
    if (step := plain_step()) is None:
        return make(*arguments)
    key = make, *[each if type(each) is int else (id(each),) for each in arguments]
    if key not in step.results:
        step.results[key] = make(*arguments), arguments  # Holding them keeps their ids unique.
    result: _Result = step.results[key][0]
    return result


@wraps_stock
def transformer(model: Module, *args: Any, **kwargs: Any) -> Any:
    build_in_parallel(model, args[0] if args else kwargs.get("hidden_states"), (TRANSFORMER,))
    token = _current.set(Step(model))
    try:
        return type(model).forward(model, *args, **kwargs)
    finally:
        _current.reset(token)


def enter_block(x: Tensor, text: Tensor, rows: int) -> tuple[bool, DiffusionTransformer | None]:
    """Whether a fused block takes these streams and so many rows of conditioning, and its op.

    With no op, as on trial, the block restates the stock one in plain torch.
    """
    if (step := _current.get()) is not None:
        step.enter_block()
    if not are_streams(x, text) or rows not in (1, x.size(0)):
        return False, None
    op = transformer_op(x)
    return op is not None or on_trial(), op


def are_streams(x: Tensor, text: Tensor | None) -> bool:
    if not are_plain(x, text) or x.dim() != 3:
        return False
    return text is None or (text.dim() == 3 and text.size(0) == x.size(0))


def default_backend_is_native() -> bool:
    """Whether diffusers sends attention to torch, where a processor names no back end."""
    name, function = sys.modules[DISPATCH]._AttentionBackendRegistry.get_active_backend()
    return name == "native" and getattr(function, "__globals__", {}).get("__name__") == DISPATCH


def graphs_pay(values: Callable[[Module, Tensor], int]) -> Callable[..., bool]:
    """`values` counts those of a hidden state, given the model and its latents."""

    def suits_graphs(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        latents = args[0] if args else kwargs.get("hidden_states")
        try:
            given = sum(tensor.numel() for tensor in flatten((args, kwargs), "arguments")[1])
        except NotCapturableError:
            return True  # The runner says why not.
        return (
            isinstance(latents, Tensor)
            and max(given, values(model, latents)) <= _MAX_GRAPHED
            # A graph would not notice that `attention_backend` has been entered or left.
            and (DISPATCH not in sys.modules or default_backend_is_native())
        )

    return suits_graphs
