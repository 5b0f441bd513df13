"""Stand-ins for a pipeline's VAE, text encoder and UNet that run them as graphs."""

from __future__ import annotations

import functools
import inspect
import logging
import types
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch

from opbuild import _torch
from opbuild.errors import InputError, UnsupportedError
from opbuild.models.fused import layout
from opbuild.models.fused.forward import row_major
from opbuild.models.graphs.model_runner import ModelRunner
from opbuild.models.graphs.runner import GraphStats

__all__ = ["GraphedClipEncoder", "GraphedUNet", "GraphedVAE"]

_own = object.__getattribute__
_WRAPPED = property(lambda wrapper: wrapper.wrapped, doc="The wrapped model.")
# Their `decode` takes a generator only to share a signature with decoders that sample.
_DETERMINISTIC_DECODERS = frozenset({"AutoencoderKL", "AutoencoderTiny", "AsymmetricAutoencoderKL"})


def _class_method(model: torch.nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    # An attribute of the instance may be a hook that was put round the wrapper's method.
    return getattr(type(model), name)(model, *args, **kwargs)


def _convolutions(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [each for each in model.modules() if isinstance(each, torch.nn.Conv2d)]


def _unet_method(model: torch.nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Return the sample in the usual layout, so that `view` works on it as before."""
    if not torch.compiler.is_compiling():
        layout.pin_if_captured(model)
        for conv in _convolutions(model):
            layout.take(conv)
    result = _class_method(model, name, *args, **kwargs)
    has_residuals = type(result) is tuple and not isinstance(next(iter(result), None), torch.Tensor)
    return result if has_residuals else row_major(result)


class _PassesFor(type):
    """A wrapper's type equals its model's, since `from_pipe` asks `type(vae) in expected`."""

    _model_class: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._model_class

    # Not the model class's, so that tables keyed by type keep the two apart.
    __hash__ = type.__hash__


def _signed(method: Callable[..., Any], like: Callable[..., Any]) -> Callable[..., Any]:
    """Some pipelines choose what to pass by reading the signature of a model's method."""

    @functools.wraps(method)
    def signed(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return method(self, *args, **kwargs)

    vars(signed)["__signature__"] = inspect.signature(like)
    return signed


def _skip_in_dynamo(members: Iterable[object]) -> None:
    """`torch.compile` cannot trace a proxy. It starts at the first frame beneath, instead."""
    for member in members:
        code = getattr(getattr(member, "fget", member), "__code__", member)
        if isinstance(code, types.CodeType):
            _torch.skip_code(code)
            _skip_in_dynamo(code.co_consts)


@functools.cache
def _class_for(wrapper: type, model: type) -> type:
    names = {"_model_class": model, "__module__": wrapper.__module__, "__doc__": wrapper.__doc__}
    for name in ("forward", "encode", "decode"):
        ours, theirs = getattr(wrapper, f"_{name}", None), getattr(model, name, None)
        if ours is not None and inspect.isfunction(theirs):
            names[f"_{name}"] = _signed(ours, theirs)
    kind = _PassesFor(wrapper.__name__, (wrapper,), names)
    bases = [base for base in kind.__mro__[1:] if base.__module__ == __name__]
    try:
        _skip_in_dynamo(member for c in (kind, _PassesFor, *bases) for member in vars(c).values())
    except UnsupportedError as error:
        logging.getLogger("opbuild.graphs").warning("Do not torch.compile a wrapper: %s", error)
    return kind


def _declared_class(wrapper: object) -> type:
    kind = type(wrapper)
    return kind.__bases__[0] if isinstance(kind, _PassesFor) else kind


def _hookable(name: str, doc: str) -> Any:
    """The graphed method, unless a hook such as accelerate's has taken its place."""

    def get(wrapper: GraphedModel) -> Any:
        model = wrapper.wrapped
        method = vars(model).get(name)
        # Removing a hook leaves the class's own method behind on the instance.
        stock = method is None or method == types.MethodType(getattr(type(model), name), model)
        return getattr(wrapper, f"_{name}") if stock else method

    return property(get, doc=doc)


class GraphedModel(torch.nn.Module):
    """A proxy. All but a few names are the wrapped model's, `__class__` and `__dict__` included.

    So `isinstance`, state-dict keys, `model_index.json` and a parent module's traversal all see
    the wrapped model, and nothing can go stale.
    """

    _OWN: ClassVar[frozenset[str]] = frozenset()
    """Filled with the names that these classes define."""
    wrapped: torch.nn.Module
    enable_cuda_graph: bool
    _runners: dict[str, ModelRunner]

    def __init_subclass__(cls) -> None:
        defined = {
            name
            for kind in cls.__mro__
            if issubclass(kind, GraphedModel)
            for name in vars(kind)
            if not name.startswith("__")
        }
        kept = {"wrapped", "enable_cuda_graph", "_runners", "_call_impl", "_wrapped_call_impl"}
        cls._OWN = frozenset({*defined, *kept, "__call__", "__reduce_ex__", "__deepcopy__"})

    def __init__(self, model: torch.nn.Module, enable_cuda_graph: bool) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InputError(
                f"{type(self).__name__} wraps a torch.nn.Module; got {type(model).__name__}.\n"
                "  Pass one of the pipeline's models, or give the pipeline to opbuild.optimize."
            )
        self.wrapped = model.wrapped if isinstance(model, GraphedModel) else model
        self.enable_cuda_graph = enable_cuda_graph
        self._runners = {}
        kind: type = type(self.wrapped)
        object.__setattr__(self, "__class__", _class_for(_declared_class(self), kind))

    def __getattribute__(self, name: str) -> Any:
        if name in type(self)._OWN:
            return _own(self, name)
        model = _own(self, "wrapped")
        value = getattr(model, name)
        if (
            type(value) is not types.MethodType
            or value.__self__ is not model
            or name in vars(model)
        ):
            return value

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            # `to`, `eval` and their like return their model, which has to stay wrapped.
            result = value(*args, **kwargs)
            return self if result is model else result

        return method

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} and its model have no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("wrapped", "enable_cuda_graph", "_runners"):
            object.__setattr__(self, name, value)
        else:
            setattr(self.wrapped, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.wrapped, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self.wrapped), *(n for n in self._OWN if not n.startswith("_"))})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.wrapped!r})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _declared_class(self), (self.wrapped, self.enable_cuda_graph)

    def _add_runner(self, method: str, function: Callable[..., Any] = _class_method) -> None:
        model = self.wrapped
        name = f"{type(model).__name__}.{method}"
        self._runners[method] = ModelRunner(model, functools.partial(function, model, method), name)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        runner = self._runners[method]
        return (runner if self.enable_cuda_graph else runner._function)(*args, **kwargs)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run("forward", *args, **kwargs)

    forward = _hookable("forward", "The graphed forward pass.")

    @property
    def graph_stats(self) -> dict[str, GraphStats]:
        """What the runner of each graphed method has done."""
        return {method: runner.stats for method, runner in self._runners.items()}

    def release_graphs(self) -> None:
        """Free the graphs. Later calls capture anew."""
        for runner in self._runners.values():
            runner.release()


class GraphedVAE(GraphedModel):
    """A VAE whose `encode` and `decode` run as graphs. Its weights are frozen."""

    vae = _WRAPPED

    def __init__(self, vae: torch.nn.Module, enable_cuda_graph: bool = True) -> None:
        super().__init__(vae, enable_cuda_graph)
        for method in ("encode", "decode"):
            self._add_runner(method)
        self.wrapped.requires_grad_(False)

    encode = _hookable("encode", "Its distribution samples eagerly, so a generator is honoured.")
    decode = _hookable("decode", "The latents come first, or by the name `x` or `z`.")

    def _encode(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run("encode", *args, **kwargs)

    def _decode(self, /, *args: Any, **kwargs: Any) -> Any:
        if not args:
            args = tuple(kwargs.pop(name) for name in ("x", "z") if name in kwargs)
        owner = next(
            (kind for kind in type(self.wrapped).__mro__ if "decode" in vars(kind)), object
        )
        if owner.__name__ in _DETERMINISTIC_DECODERS:
            kwargs.pop("generator", None)
            args = tuple(None if isinstance(each, torch.Generator) else each for each in args)
        return self._run("decode", *args, **kwargs)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        # With the wrapper as `self`, both halves replay, and the sampling between them is eager.
        return type(self.wrapped).forward(self, *args, **kwargs)


class GraphedClipEncoder(GraphedModel):
    """A CLIP text model, with or without projection, that runs as graphs."""

    enc = _WRAPPED

    def __init__(self, enc: torch.nn.Module, enable_cuda_graph: bool = True) -> None:
        super().__init__(enc, enable_cuda_graph)
        self._add_runner("forward")

    def _build_causal_attention_mask(
        self, bsz: int, seq_len: int, dtype: torch.dtype
    ) -> torch.Tensor:
        """Return `[bsz, 1, seq_len, seq_len]`, the dtype's minimum above the diagonal."""
        device = next(self.wrapped.parameters()).device
        shape = (bsz, 1, seq_len, seq_len)
        return torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device=device).triu_(1)


class GraphedUNet(GraphedModel):
    """A UNet or a ControlNet that runs as graphs, its convolutions channels-last."""

    unet = _WRAPPED

    def __init__(self, unet: torch.nn.Module, enable_cuda_graph: bool = True) -> None:
        super().__init__(unet, enable_cuda_graph)
        self._add_runner("forward", _unet_method)
        for conv in _convolutions(self.wrapped):
            if layout.manage(conv):
                layout.reorder(conv.weight, torch.channels_last)
