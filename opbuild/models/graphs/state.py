"""Tells, on every call, whether a callable's state is still the one that its graphs saw."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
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

    def __init__(self, scan: Scan, on_death: Callable[[], None]) -> None:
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
        for each in scan.identities:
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


class Snapshot:
    """The live objects beside copies of them. Every comparison runs inside the interpreter's C."""

    def __init__(self, scan: Scan, state: State) -> None:
        self.state = state
        self.obstacle = scan.obstacle
        self.foreign = scan.foreign
        self.tensors = scan.tensors
        self.devices = {tensor.device for tensor in scan.tensors}
        self._addresses = list(map(_address, scan.tensors))
        self._strides = list(map(_stride, scan.tensors))
        self._forms = list(map(_form, scan.tensors))
        self._objects, self._attributes = scan.objects, scan.attributes
        self._types = list(map(_class, scan.objects))
        self._containers, self._contents = scan.containers, scan.contents
        self._empties = scan.empties
        self._ordered, self._orders = scan.ordered, list(map(tuple, scan.ordered))
        self._probes, self._readings = scan.probes, scan.readings
        self._routes = [
            (scan.proxies.get(id(module), module), table, name, child)
            for module in scan.routes.values()
            for table in ("_modules", "_parameters")
            for name, child in vars(module)[table].items()
            if table == "_parameters" or id(child) in scan.routes
        ]

    def needs_gradients(self) -> bool:
        """Tell whether a weight asks for a gradient."""
        return any(map(_requires_grad, self.tensors))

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
                self._attributes == list(map(vars, self._objects))
                and self._contents == self._containers
                and not any(self._empties)
                and self._types == list(map(_class, self._objects))
                and self._orders == list(map(tuple, self._ordered))
                and self._forms == list(map(_form, self.tensors))
                and self._strides == list(map(_stride, self.tensors))
                and self._readings == [read() for read in self._probes]
            )
        except Exception:
            # Only a value that was replaced has its own __eq__ called, and an array's has no truth.
            return False

    def holds(self) -> bool:
        """Tell whether nothing has changed."""
        return self.memory_holds() and self.rest_holds()
