"""Give every rank its part of the first rank's parameters, holding few of them whole at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from opbuild import _torch
from opbuild.deepcompile.integrations.initialisers import Constructed, adapter_starts
from opbuild.deepcompile.sharding.params import Param
from opbuild.deepcompile.sharding.peers import Peers
from opbuild.deepcompile.sharding.registry import SUPERSEDED
from opbuild.errors import InputError

Init = Callable[[nn.Module], object]

_UNIT_BYTES = 1 << 30
_UNIT_SHARE = 8  # a unit is at most this fraction of the model, or one module


def make_shards(
    model: nn.Module, params: Sequence[Param], peers: Peers, device: torch.device, init: Init | None
) -> None:
    """Turn each `Param.shard` into a shard. The model is untouched if initialising it fails."""
    made = _Initialiser(model, params, peers, device, init)
    made.run()
    for param, whole in [(param, param.shard) for param in params]:
        part = made.values.pop(id(whole), None)
        if part is None:
            part = param.cut(_shared(whole, peers, device))
        if whole.is_meta:
            param.shard = nn.Parameter(part, whole.requires_grad)
            vars(param.shard).update(vars(whole))
            vars(whole)[SUPERSEDED] = True
            for module, attribute in param.owners:
                module._parameters[attribute] = param.shard
        else:
            # The same object, so an optimizer that was made before shard() still trains it.
            whole.grad = None
            whole.data = part
    for buffer in model.buffers():
        if id(buffer) not in made.values:
            made.values[id(buffer)] = _shared(buffer, peers, device)
    slots = [(m._buffers, *item) for m in model.modules() for item in m._buffers.items()]
    for table, name, original in slots:
        table[name] = made.values.get(id(original))


def _shared(tensor: Tensor, peers: Peers, device: torch.device) -> Tensor:
    if tensor.is_meta:
        tensor = torch.empty_like(tensor, device=device)
    tensor = tensor.detach().to(device).contiguous()
    if tensor.numel():
        peers.broadcast(tensor)
    return tensor


def _meta_on_first_rank(model: nn.Module, peers: Peers) -> set[int]:
    """The ids of the tensors that need initialising. Rank 0 alone needs values for the others."""
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    ours = [tensor.is_meta for tensor in tensors.values()]
    first, *others = peers.exchange("the tensors on the meta device", ours)
    for rank, theirs in enumerate(others, 1):
        for name, here, there in zip(tensors, first, theirs, strict=True):
            if here and not there:
                raise InputError(
                    f"'{name}' is on the meta device on rank 0, and has values on rank {rank}.\n"
                    "  Every rank starts from rank 0's values, so load the weights there."
                )
    return {id(tensor) for tensor, meta in zip(tensors.values(), first, strict=True) if meta}


def _tensors(module: nn.Module) -> Iterator[tuple[dict[str, Tensor], str, Tensor]]:
    for table in (module._parameters, module._buffers):
        for name, tensor in table.items():
            if tensor is not None:
                yield table, name, tensor  # type: ignore[misc]


class _Initialiser:
    """Builds meta tensors unit by unit. A unit is a subtree that is small enough to hold whole,
    so a parent's initialiser can still adjust its children."""

    def __init__(
        self,
        model: nn.Module,
        params: Sequence[Param],
        peers: Peers,
        device: torch.device,
        init: Init | None,
    ) -> None:
        self.model, self.peers, self.device, self.init = model, peers, device, init
        self.params = {id(param.shard): param for param in params}
        self.limit = min(_UNIT_BYTES, sum(p.shard.nbytes for p in params) // _UNIT_SHARE)
        self.values: dict[int, Tensor] = {}  # of meta tensors: a shard, or a whole buffer
        self.paths = {module: path for path, module in model.named_modules()}
        self.inits: dict[nn.Module, Init | None] = {}
        self.unset = _meta_on_first_rank(model, peers)
        self.adapters = adapter_starts(model, self.unset, has_init=init is not None)
        self.constructed = Constructed(model)

    def run(self) -> None:
        self._inherit(self.model, None)
        with torch.no_grad():
            self._visit(self.model)

    def _inherit(self, module: nn.Module, inherited: Init | None) -> None:
        """Note the `_init_weights` of the nearest transformers model around each module."""
        self.inits[module] = inherited = getattr(module, "_init_weights", inherited)
        for child in module.children():
            self._inherit(child, inherited)

    def _visit(self, module: nn.Module) -> None:
        family = list(module.modules())
        if not any(
            id(tensor) in self.unset for member in family for *_, tensor in _tensors(member)
        ):
            return
        small = sum(p.nbytes for p in module.parameters()) <= self.limit
        if small or module in self.adapters or self._adjusts_children(module):
            self._build(_children_first(module))
            return
        for child in module.children():
            self._visit(child)
        self._build([module])

    def _adjusts_children(self, module: nn.Module) -> bool:
        """Try a module's initialiser while its children are meta, to see if it writes to them."""
        below = [t for child in module.children() for t in child.parameters()]
        if not below or not self.unset.issuperset(map(id, module.parameters())):
            return False
        before = [_torch.version_of(tensor) for tensor in below]
        self._initialise(module)
        return before != [_torch.version_of(tensor) for tensor in below]

    def _initialise(self, module: nn.Module) -> None:
        if init := self.init or self.inits[module]:
            init(module)
            return
        for name in ("reset_parameters", "_reset_parameters"):
            if callable(reset := getattr(module, name, None)):
                reset()
                return

    def _build(self, modules: Sequence[nn.Module]) -> None:
        entries = [(module, *entry) for module in modules for entry in _tensors(module)]
        # Real tensors get stand-ins too, so that an initialiser cannot overwrite them.
        fresh = {id(tensor): self._blank(tensor) for *_, tensor in entries}
        try:
            for _, table, name, tensor in entries:
                table[name] = fresh[id(tensor)]
            for module in modules:
                self._initialise(module)
            for module in modules:  # last, as the model's own initialiser takes them for its layers
                for start in self.adapters.get(module, ()):
                    start()
            for module, table, name, tensor in entries:
                if id(tensor) in self.unset and id(tensor) not in self.values:
                    self._keep(module, name, tensor, table[name])
        finally:
            for _, table, name, tensor in entries:
                table[name] = tensor

    def _blank(self, like: Tensor) -> Tensor:
        blank = torch.full_like(like, _unwritten(like.dtype), device=self.device)
        return nn.Parameter(blank, like.requires_grad) if isinstance(like, nn.Parameter) else blank

    def _keep(self, module: nn.Module, name: str, original: Tensor, value: Tensor | None) -> None:
        if value is None or value.is_meta or _is_unwritten(value):
            value = self.constructed.value(module, name, original)
        if value is None:
            path = f"{self.paths[module]}.{name}".lstrip(".")
            raise InputError(
                f"'{path}' is on the meta device, and nothing gave it values.\n"
                "  Give its module a reset_parameters(), or pass shard(init=...), which is called "
                "with each module."
            )
        value = _shared(value, self.peers, self.device)
        if param := self.params.get(id(original)):
            value = param.cut(value)
        self.values[id(original)] = value


def _children_first(root: nn.Module) -> list[nn.Module]:
    found: dict[nn.Module, None] = {}
    root.apply(lambda module: found.setdefault(module))
    return list(found)


def _unwritten(dtype: torch.dtype) -> float:
    """A value that no initialiser leaves behind."""
    if dtype is torch.bool:
        return False
    return math.nan if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).max


def _is_unwritten(value: Tensor) -> bool:
    if value.dtype.is_floating_point or value.dtype.is_complex:
        return bool(value.isnan().any())
    return (
        value.numel() > 0
        and _torch.version_of(value) == 0
        and bool((value == _unwritten(value.dtype)).all())
    )
