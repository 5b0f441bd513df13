"""Tells, on every call, whether a callable's state is still the one that its graphs saw."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter

import torch

from opbuild.models.graphs.scan import Scan

_address = torch.Tensor.data_ptr
_stride = torch.Tensor.stride
_class = attrgetter("__class__")
_form = attrgetter("shape", "dtype")
_requires_grad = attrgetter("requires_grad")
_REMEMBERED_CALLS = 256


class State:
    """One value of the state, which may come back. It keeps no weight alive."""

    def __init__(self, identities: Iterable[object], on_death: Callable[[], None]) -> None:
        self.dead = False
        """Memory or code that its graphs would use has been freed."""
        self.refused: set[Hashable] = set()
        self._sightings: OrderedDict[Hashable, int] = OrderedDict()
        me = weakref.ref(self)

        def die(_: object) -> None:
            state = me()
            if state is not None and not state.dead:
                state.dead = True
                on_death()

        # An id stands for its object only while that lives.
        self._held: list[object] = []
        for each in identities:
            try:
                self._held.append(weakref.ref(each, die))
            except TypeError:
                self._held.append(each)

    def sightings(self, call: Hashable) -> int:
        """Return how often a call has run eagerly and left the state as it was."""
        return self._sightings.get(call, 0)

    def saw(self, call: Hashable) -> None:
        """Count one sighting."""
        self._sightings[call] = self._sightings.pop(call, 0) + 1
        if len(self._sightings) > _REMEMBERED_CALLS:
            self.forget(next(iter(self._sightings)))

    def forget(self, call: Hashable) -> None:
        """Treat a call as new again."""
        self._sightings.pop(call, None)
        self.refused.discard(call)


class Snapshot(Scan):
    """The live objects beside copies of them. Every comparison runs inside the interpreter's C."""

    state: State

    def __init__(self, roots: Iterable[object]) -> None:
        super().__init__(roots)
        self.devices = {tensor.device for tensor in self.tensors}
        self._addresses = list(map(_address, self.tensors))
        self._strides = list(map(_stride, self.tensors))
        self._forms = list(map(_form, self.tensors))
        self._types = list(map(_class, self.objects))
        self._orders = list(map(tuple, self.ordered))
        self._routes = [
            (self.proxies.get(id(module), module), table, name, child)
            for module in self.routes.values()
            for table in ("_modules", "_parameters")
            for name, child in vars(module)[table].items()
            if table == "_parameters" or id(child) in self.routes
        ]

    def take_description(self) -> tuple[Hashable, list[object]]:
        """Return the tokens and the identities, and let go of what would keep a model alive."""
        description = (*self.tokens, self.obstacle), self.identities
        del self.tokens, self.identities, self.routes, self._seen, self._path
        return description

    def needs_gradients(self) -> bool:
        """Tell whether a weight asks for a gradient now."""
        return torch.is_grad_enabled() and any(map(_requires_grad, self.tensors))

    def memory_holds(self) -> bool:
        """Tell whether replaying is harmless, though perhaps out of date.

        It is when every weight is still where it was, and indices that suit the embeddings of
        now also suit those of then.
        """
        try:
            return (
                not self.state.dead
                and self._addresses == list(map(_address, self.tensors))
                and all(vars(m)[table].get(name) is child for m, table, name, child in self._routes)
            )
        except (RuntimeError, ReferenceError):
            return False

    def rest_holds(self) -> bool:
        """Tell whether all that `memory_holds` leaves out is unchanged too."""
        try:
            # The copies stand on the left, so that their stand-ins for tensors do the comparing.
            return (
                self.attributes == list(map(vars, self.objects))
                and self.contents == self.containers
                and not any(self.empties)
                and self._types == list(map(_class, self.objects))
                and self._orders == list(map(tuple, self.ordered))
                and self._forms == list(map(_form, self.tensors))
                and self._strides == list(map(_stride, self.tensors))
                and self.readings == [read() for read in self.probes]
            )
        except Exception:
            # Only a value that was replaced has its own __eq__ called, and an array's has no truth.
            return False

    def holds(self) -> bool:
        """Tell whether nothing has changed."""
        return self.memory_holds() and self.rest_holds()
