"""Times opbuild.optimize on diffusion transformers, beside eager and per-block torch.compile.

    python benchmarks/optimize_transformers.py --json transformers.json

Each model has a process, in which every way runs on the same random bf16 weights. The processes
prepare side by side, as many as the GPU holds, and are timed one at a time. So torch.compile's
first results compete for the cores, and opbuild's do not.
"""

import argparse
import contextlib
import copy
import functools
import json
import os
import statistics
import tempfile
import types
from pathlib import Path

import torch

import opbuild

if __package__:
    from . import transformer_architectures as architectures
    from .optimize import describe_machine, render, worker
    from .timing import stopwatch, take_turns
    from .wrappers import MIB, relative_error
else:
    import transformer_architectures as architectures
    from optimize import describe_machine, render, worker
    from timing import stopwatch, take_turns
    from wrappers import MIB, relative_error

NO_HOPPER = "opbuild, no Hopper"
_subject = types.SimpleNamespace()  # What this worker process measures.


def twin(model):
    """Return other modules around the same memory."""
    shared = {id(p): torch.nn.Parameter(p.data, False) for p in model.parameters()}
    return copy.deepcopy(model, shared | {id(each): each for each in model.buffers()})


def blocks_of(model):
    lists = [each for each in model.children() if isinstance(each, torch.nn.ModuleList)]
    return [block for blocks in lists for block in blocks]


@torch.no_grad()
def step(model, inputs):
    return model(**inputs, return_dict=False)[0]


def exact_step(model, inputs):
    """Return the result in fp32. The blocks are widened one at a time, so that it fits."""
    torch.backends.cudnn.allow_tf32 = False
    model = twin(model)
    for block in blocks_of(model):
        block.register_forward_pre_hook(lambda block, _: block.float() and None)
        block.register_forward_hook(lambda block, *_: block.to("meta") and None)
    for name, child in list(model.named_children()):
        if not isinstance(child, torch.nn.ModuleList):
            setattr(model, name, child.float())
    inputs = {
        name: x.float() if isinstance(x, torch.Tensor) and x.is_floating_point() else x
        for name, x in inputs.items()
    }
    return step(model, inputs).cpu()


def load(name, caches, tiny, hopper):
    for variable in ("OPBUILD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = os.path.join(caches, name, str(hopper), variable)
    if not hopper:
        os.environ["OPBUILD_NO_HOPPER"] = "1"
    device = opbuild.get_accelerator().device_name()
    _subject.stock = architectures.build(name, device, tiny)
    _subject.inputs = architectures.example_inputs(name, device, tiny)
    _subject.other_inputs = architectures.example_inputs(name, device, tiny, other_size=True)
    _subject.models = {}
    accelerator = opbuild.get_accelerator()
    accelerator.empty_cache()
    # Holes that the construction left between the weights would hide the activations' memory.
    if accelerator.memory_reserved() > 1.05 * accelerator.memory_allocated():
        _subject.stock.cpu()
        accelerator.empty_cache()
        _subject.stock.to(device)


def reference():
    result = exact_step(_subject.stock, _subject.inputs).numpy()
    opbuild.get_accelerator().empty_cache()
    return result


def start(way):
    """Speed up a twin and warm it. Return the seconds to its first result, and its peak memory."""
    accelerator, model = opbuild.get_accelerator(), twin(_subject.stock)
    speed_up = {
        "eager": lambda model: None,
        "torch.compile": lambda model: [block.compile() for block in blocks_of(model)],
    }.get(way, opbuild.optimize)
    accelerator.empty_cache()
    accelerator.reset_peak_memory_stats()
    seconds = stopwatch(lambda: (speed_up(model), step(model, _subject.inputs)))
    results = [step(model, _subject.inputs) for _ in range(2)]
    _subject.models[way] = model
    # A graph's pool counts as reserved and not as allocated, so only this figure is fair.
    figures = {"cold_s": seconds, "start_peak_mib": accelerator.max_memory_reserved() / MIB}
    return figures, results[-1].float().cpu().numpy()


def new_size():
    """Return the seconds to the first result at another size, and what had to be built for it."""
    cache = Path(os.environ["OPBUILD_CACHE_DIR"])
    before = set(cache.rglob("*"))
    seconds = stopwatch(lambda: step(_subject.models["opbuild"], _subject.other_inputs))
    return {"new_size_s": seconds, "new_files": len(set(cache.rglob("*")) - before)}


def measure():
    """Return each way's median ms. Steps come in runs, as in a pipeline, so the chip throttles."""
    times = {way: [] for way in _subject.models}
    for _ in range(2):
        for way, model in _subject.models.items():
            call = functools.partial(step, model, _subject.inputs)
            call()
            times[way] += take_turns([call], rounds=2, seconds=0.4)[0]
    return {way: 1e3 * statistics.median(spans) for way, spans in times.items()}


def free_gib():
    return opbuild.get_accelerator().available_memory() / 2**30


def batches(names, room):
    """Split the models into as few groups as fit in so many GiB."""
    groups = []
    for name in names:
        fitting = (g for g in groups if sum(map(architectures.GIB.get, [*g, name])) <= room)
        if (group := next(fitting, None)) is None:
            groups.append(group := [])
        group.append(name)
    return groups


class Run:
    """The results so far, as `table[model][way][figure]`."""

    def __init__(self, models, caches, tiny):
        self.table = {name: {} for name in models}
        self._options, self._processes, self._exact = (caches, tiny), {}, {}

    @contextlib.contextmanager
    def loaded(self, hopper):
        with contextlib.ExitStack() as stack:
            for name in self.table:
                self._processes[name] = stack.enter_context(worker(architectures.MODULES))
            jobs = [
                process.apply_async(load, (name, *self._options, hopper))
                for name, process in self._processes.items()
            ]
            for job in jobs:
                job.get()
            yield
            for name, process in self._processes.items():
                for way, ms in process.apply(measure).items():
                    self.table[name][way]["ms"] = ms

    def _at_once(self, function, *arguments):
        jobs = {
            name: each.apply_async(function, arguments) for name, each in self._processes.items()
        }
        return {name: job.get() for name, job in jobs.items()}

    def _note(self, name, way, figures, result):
        error = relative_error(torch.from_numpy(result), torch.from_numpy(self._exact[name]))
        self.table[name][way] = figures | {"error": error}

    def find_references(self):
        self._exact = self._at_once(reference)

    def start_at_once(self, way, keep=("start_peak_mib",)):
        for name, (figures, result) in self._at_once(start, way).items():
            self._note(name, way, {key: figures[key] for key in keep}, result)

    def start_opbuild(self):
        for name, process in self._processes.items():
            self._note(name, "opbuild", *process.apply(start, ("opbuild",)))
            self.table[name]["opbuild"] |= process.apply(new_size)


def main(arguments=None):
    names = list(architectures.TITLES)
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--hopper-only", action="store_true", help="leave OPBUILD_NO_HOPPER out")
    parser.add_argument("--tiny", action="store_true", help="small models, to try the script out")
    parser.add_argument("--json", help="also write the figures to this file")
    options = parser.parse_args(arguments)
    with worker(architectures.MODULES) as process:
        room = process.apply(free_gib)
    table = dict.fromkeys(options.models)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        for group in batches(options.models, room):
            run = Run(group, caches, options.tiny)
            with run.loaded(hopper=True):
                run.find_references()
                run.start_at_once("eager")
                run.start_opbuild()
                if not options.no_compile:
                    run.start_at_once("torch.compile", keep=["cold_s"])
            if not options.hopper_only:
                with run.loaded(hopper=False):
                    run.start_at_once(NO_HOPPER)
            table |= run.table
            print(render(run.table, architectures.TITLES), flush=True)
    machine = describe_machine(torch.bfloat16)
    print(machine)
    if options.json:
        with open(options.json, "w") as file:
            json.dump({"version": 1, "machine": machine, "models": table}, file, indent=1)


if __name__ == "__main__":
    main()
