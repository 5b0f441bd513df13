"""A host back end that has every optional feature, for tests to break one member at a time."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opbuild import Accelerator


class Recorder(TorchDispatchMode):
    """Keeps each op and its output, to be run later, as a device's stream capture does."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a value cannot be read during a capture")
        out = args[0] if func._schema.is_mutable else torch.zeros_like(func(*args, **kwargs or {}))
        self.steps.append(lambda: out.copy_(func(*args, **kwargs or {})))
        return out


class Sound(Accelerator):
    name, device_type = "sound", "cpu"
    capturing = False

    def create_graph(self):
        return []

    @contextlib.contextmanager
    def capture_to_graph(self, graph, pool=None, stream=None):
        self.capturing = True
        try:
            with Recorder(graph):
                yield
        finally:
            self.capturing = False

    def replay_graph(self, graph):
        for step in graph:
            step()

    def is_capturing(self):
        return self.capturing


def altered(**members):
    return type("Altered", (Sound,), members)()
