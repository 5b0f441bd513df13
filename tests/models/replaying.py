"""An accelerator whose graphs work on the CPU as CUDA's do, hazards included.

A capture notes each ATen call with the memory and the scalars that it had. A replay repeats those
calls and runs no other Python, so frozen arguments and stale weights give wrong results, and freed
memory an error. A capture computes nothing, and graphs of one pool overwrite each other's outputs.
"""

import contextlib
import threading
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opbuild.accelerators.cpu import CpuAccelerator

aten = torch.ops.aten
HOST_READS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.equal}
_thread = threading.local()


class Pointer:
    """A tensor's address and layout, which do not keep its memory alive."""

    def __init__(self, tensor):
        self.storage = weakref.ref(tensor.untyped_storage())
        self.address = tensor.untyped_storage().data_ptr()
        self.dtype = tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = self.storage()
        if storage is None or storage.data_ptr() != self.address:
            raise SystemError("illegal memory access: the graph refers to freed memory")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Pool:
    def __init__(self):
        self.graphs = weakref.WeakSet()
        self.blocks = []

    def fit(self, size):
        """Keep every block, and add one when none is large enough, as a caching allocator does."""
        if size > max(self.blocks, default=0):
            self.blocks.append(size)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []
        self.scratch = {}
        self.overwritten = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket in HOST_READS:
            raise RuntimeError("operation not permitted when stream is capturing")
        if op is aten.lift_fresh.default:
            if args[0].dim():
                raise RuntimeError("cannot copy from the host while capturing")
            self.scratch[None, len(self.scratch)] = args[0]
            return args[0]
        with self:
            decomposed = op.decompose(*args, **kwargs)
        if decomposed is not NotImplemented:
            return decomposed
        read = {id(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs))}
        if op._schema.is_mutable or "batch_norm" in op.name():
            for tensor in tensors_in((args, kwargs)):
                if id(tensor.untyped_storage()) not in self.scratch:
                    storage = tensor.untyped_storage()
                    self.overwritten.append((storage, storage.clone()))
        inputs = tree_map_only(torch.Tensor, Pointer, (args, kwargs))
        result = op(*args, **kwargs)
        made = [t if id(t.untyped_storage()) not in read else None for t in tensors_in(result)]
        for tensor in made:
            if tensor is not None:
                self.scratch[id(tensor.untyped_storage())] = tensor.detach()
                self.pool.fit(tensor.untyped_storage().nbytes())
        if op._schema.is_mutable or any(tensor is not None for tensor in made):
            self.steps.append((op, inputs, tree_map_only(torch.Tensor, Pointer, made)))
        return result

    def poison(self):
        for key, tensor in self.scratch.items():
            if isinstance(key, int):
                tensor.untyped_storage().fill_(255)

    def replay(self):
        for graph in list(self.pool.graphs):
            graph.poison()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, inputs, outputs in self.steps:
                args, kwargs = tree_map_only(Pointer, Pointer.tensor, inputs)
                for pointer, value in zip(outputs, tensors_in(op(*args, **kwargs)), strict=True):
                    if pointer is not None:
                        pointer.tensor().copy_(value)


class ReplayingAccelerator(CpuAccelerator):
    name = "replaying"

    def __init__(self):
        self.pools = weakref.WeakSet()
        self.graphs = weakref.WeakSet()

    def create_graph(self):
        graph = Graph()
        self.graphs.add(graph)
        return graph

    def graph_pool_handle(self):
        pool = Pool()
        self.pools.add(pool)
        return pool

    @contextlib.contextmanager
    def capture_to_graph(self, graph, pool=None, stream=None):
        graph.pool = pool or self.graph_pool_handle()
        graph.pool.graphs.add(graph)
        random = torch.get_rng_state()
        _thread.capturing = True
        try:
            with self.stream(stream), graph:
                yield
        finally:
            _thread.capturing = False
            torch.set_rng_state(random)
            while graph.overwritten:
                storage, before = graph.overwritten.pop()
                storage.copy_(before)
            graph.poison()

    def is_capturing(self):
        return getattr(_thread, "capturing", False)

    def memory_reserved(self, device_index=None):
        return sum(sum(pool.blocks) for pool in self.pools)

    def empty_cache(self):
        pass
