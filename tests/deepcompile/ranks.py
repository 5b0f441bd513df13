"""Real gloo ranks for tests. Most tests share one group of three, and so its compiled graphs."""

import importlib
import inspect
import multiprocessing.connection
import os
import time
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import opbuild

# Forking after the imports saves seconds for each rank, but such a child cannot use CUDA.
_context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "torch._inductor.compile_fx",
        "torch.distributed.checkpoint",
        "transformers.models.llama.modeling_llama",
    ]
)
_PATIENCE = 600


def _serve(rank, world, backend, folder, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    opbuild.set_accelerator("cuda" if backend == "nccl" else "cpu")
    groups = {}
    if backend:
        timeout = timedelta(seconds=_PATIENCE)
        dist.init_process_group(backend, f"file://{folder}/store", timeout, world, rank)
        groups = {size: dist.new_group(list(range(size))) for size in range(1, world)}
    while task := pipe.recv():
        module, name, size, arguments = task
        try:
            function = getattr(importlib.import_module(module), name)
            result = getattr(function, "body", function)(groups.get(size), **arguments)
            pipe.send((True, result))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    """Processes that call `function(group, **arguments)` on request."""

    def __init__(self, folder, world, backend="gloo"):
        self.pipes, self.processes = [], []
        for rank in range(world):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, world, backend, folder, theirs))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, function, world=None, **arguments):
        """Each rank's result, or "died". A failure ends the ranks, as they may be out of step."""
        pipes = self.pipes[:world]
        for pipe in pipes:
            pipe.send((function.__module__, function.__name__, len(pipes), arguments))
        results, deadline = {}, time.monotonic() + _PATIENCE
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                self._fail("The ranks hang.")
            for pipe in ready:
                try:
                    succeeded, results[pipe] = pipe.recv()
                except EOFError:
                    succeeded, results[pipe] = True, "died"
                if not succeeded:
                    self._fail(f"Rank {pipes.index(pipe)}:\n{results[pipe]}")
        return [results[pipe] for pipe in pipes]

    def _fail(self, message):
        self.close()
        pytest.fail(message, pytrace=False)

    def alive(self):
        return all(process.is_alive() for process in self.processes)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def on_ranks(*worlds):
    """Run a test on the shared ranks, for each world size. Its first argument is the group."""

    def decorate(body):
        def test(ranks, world, **arguments):
            assert "died" not in ranks.run(body, world, **arguments)

        names = ["ranks", "world", *list(inspect.signature(body).parameters)[1:]]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test.body = body
        return pytest.mark.parametrize("world", worlds)(test)

    return decorate
