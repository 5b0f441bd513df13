"""Times opbuild.optimize beside eager, graphs alone and torch.compile. The weights are random.

    python benchmarks/optimize.py --json unets.json

Each model and way has a process of its own. From empty caches, torch.compile works on all the
models at once while opbuild takes them one by one, which needs about 16 cores and 30 GB of GPU
memory (name fewer --models for less). Then they are timed in turn. torch.compile is
"reduce-overhead" with channels-last, and with fused QKV for SDXL. The peers run with
cudnn.benchmark; opbuild has torch's defaults.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import types

import torch

import opbuild
from opbuild.models import GraphRunner

if __package__:
    from .architectures import TITLES, build, example_inputs, run
    from .timing import median_seconds, stopwatch
    from .wrappers import MIB, relative_error
else:
    from architectures import TITLES, build, example_inputs, run
    from timing import median_seconds, stopwatch
    from wrappers import MIB, relative_error

WAYS = ("eager", "graph only", "torch.compile", "opbuild")
_MODULES = (
    "diffusers.models.unets",
    "diffusers.models.autoencoders",
    "transformers.models.clip.modeling_clip",
)
_subject = types.SimpleNamespace()  # What this worker process measures.


def _device_and_dtype():
    device = opbuild.get_accelerator().device_name()
    return device, torch.float32 if device == "cpu" else torch.float16


def _graph(name, model):
    if name == "pipeline":
        for part, each in (("sd15_unet", model.unet), ("vae", model.vae), ("", model.text_encoder)):
            _graph(part, each)
    else:
        method = "decode" if name == "vae" else "forward"
        runner = GraphRunner(getattr(model, method))
        setattr(model, method, runner)


def _compile(name, model):
    if name == "pipeline":
        # Its text encoder stays eager: the second prompt would overwrite the first one's output.
        _compile("sd15_unet", model.unet)
        _compile("vae", model.vae)
        return
    if name == "sdxl_unet":
        model.fuse_qkv_projections()
    torch.nn.Module.to(model, memory_format=torch.channels_last)
    method = "decode" if name == "vae" else "forward"
    setattr(model, method, torch.compile(getattr(model, method), mode="reduce-overhead"))


def _call(inputs=None):
    with torch.no_grad():
        return run(_subject.name, _subject.model, inputs or _subject.inputs)


def start(name, way, caches, tiny):
    """Load a model, speed it up and warm it. Return the seconds from loaded to first result."""
    for variable in ("OPBUILD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = os.path.join(caches, name, way, variable)
    torch.backends.cudnn.benchmark = way != "opbuild"
    device, dtype = _device_and_dtype()
    _subject.name, _subject.tiny = name, tiny
    _subject.model = build(name, device, dtype, tiny)
    _subject.inputs = example_inputs(name, device, dtype, tiny=tiny)
    speed_up = {
        "eager": lambda name, model: None,
        "graph only": _graph,
        "torch.compile": _compile,
        "opbuild": lambda name, model: opbuild.optimize(model),
    }[way]
    seconds = stopwatch(lambda: (speed_up(name, _subject.model), _call()))
    for _ in range(2):
        _call()
    opbuild.get_accelerator().empty_cache()
    return seconds


def measure():
    """Return the time, the peak memory and the result of a warm call."""
    accelerator = opbuild.get_accelerator()
    accelerator.reset_peak_memory_stats()
    result = _call().float().cpu().numpy()
    return {
        "ms": 1e3 * median_seconds(_call, seconds=0.2),
        # A graph's pool counts as reserved and not as allocated, so only this figure is fair.
        "peak_mib": accelerator.max_memory_reserved() / MIB,
        "result": result,
    }


def new_size():
    """Return the seconds to the first result at a size that has not been seen."""
    size = 12 if _subject.tiny else (96, 72)
    inputs = example_inputs(_subject.name, *_device_and_dtype(), size, _subject.tiny)
    return stopwatch(lambda: _call(inputs))


def peak_so_far():
    """Return the peak MiB since the process began: first calls and captures included."""
    return opbuild.get_accelerator().max_memory_reserved() / MIB


def reference(name, tiny):
    """Return the result in fp32, with TF32 off."""
    torch.backends.cudnn.allow_tf32 = False
    device, _ = _device_and_dtype()
    model = build(name, device, torch.float32, tiny)
    with torch.no_grad():
        inputs = example_inputs(name, device, torch.float32, tiny=tiny)
        return run(name, model, inputs).cpu().numpy()


def plain_peak(name, tiny):
    """Return the peak MiB of the eager model with torch's defaults, so with no autotuning."""
    _subject.name = name
    _subject.model = build(name, *_device_and_dtype(), tiny)
    _subject.inputs = example_inputs(name, *_device_and_dtype(), tiny=tiny)
    for _ in range(2):
        _call()
    return peak_so_far()


def worker(modules=_MODULES):
    """Return a pool of one new process, which has the libraries imported and the device unused."""
    # Without this, importing them initialises CUDA, which a forked process cannot then use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(modules))
    return context.Pool(1)


class Run:
    """The results so far, as `table[model][way][figure]`, and the steps that fill them in."""

    def __init__(self, models, caches, tiny=False):
        self.table = {name: {way: {} for way in WAYS} for name in models}
        self._caches, self._tiny = caches, tiny
        self._cold = {}
        self._references = {}

    def begin_cold(self, name, way):
        process = worker()
        job = process.apply_async(start, (name, way, self._caches, self._tiny))
        self._cold[name, way] = process, job

    def await_cold(self, name, way, timeout=None):
        process, job = self._cold[name, way]
        self.table[name][way]["cold_s"] = job.get(timeout)
        if way == "opbuild":
            process.terminate()

    def time_compiled(self, name):
        with self._cold[name, "torch.compile"][0] as process:
            self._measure(process, name, "torch.compile")

    def time_fresh(self, name, way):
        figures = self.table[name][way]
        with worker() as process:
            figures["warm_s"] = process.apply(start, (name, way, self._caches, self._tiny))
            if way == "opbuild":
                figures["start_peak_mib"] = process.apply(peak_so_far)
            self._measure(process, name, way)
            if way == "opbuild" and name != "clip":
                figures["new_size_s"] = process.apply(new_size)

    def find_reference(self, name):
        with worker() as process:
            self._references[name] = torch.from_numpy(process.apply(reference, (name, self._tiny)))
        with worker() as process:
            peak = process.apply(plain_peak, (name, self._tiny))
        self.table[name]["eager"]["start_peak_mib"] = peak

    def _measure(self, process, name, way):
        figures = process.apply(measure)
        result = torch.from_numpy(figures.pop("result"))
        if name in self._references:
            figures["error"] = relative_error(result, self._references[name])
        self.table[name][way] |= figures


COLUMNS = {
    "ms": ("ms", ".2f"),
    "ratio": ("x opbuild", ".2f"),
    "error": ("error vs fp32", ".1e"),
    "peak_mib": ("steady MiB", ".0f"),
    "start_peak_mib": ("peak MiB", ".0f"),
    "cold_s": ("first: cold s", ".1f"),
    "warm_s": ("warm s", ".1f"),
    "new_size_s": ("new size s", ".1f"),
    "new_files": ("its new files", "d"),
}


def render(table, titles=TITLES):
    found = {key for ways in table.values() for figures in ways.values() for key in figures}
    columns = {key: each for key, each in COLUMNS.items() if key in found or key == "ratio"}
    lines = [f"{'':26}" + "".join(f"{title:>14}" for title, _ in columns.values())]
    for name, ways in table.items():
        lines.append(titles[name])
        ours = ways["opbuild"].get("ms")
        for way, figures in ways.items():
            if ours and "ms" in figures:
                figures = figures | {"ratio": figures["ms"] / ours}
            cells = [
                format(figures[key], form) if key in figures else "-"
                for key, (_, form) in columns.items()
            ]
            lines.append(f"  {way:24}" + "".join(f"{cell:>14}" for cell in cells))
    return "\n".join(lines)


def describe_machine(dtype=None):
    device, usual = _device_and_dtype()
    dtype = dtype or usual
    name = torch.cuda.get_device_name() if device == "cuda" else device
    return f"{name}, {str(dtype).removeprefix('torch.')}, torch {torch.__version__}, random weights"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--alone", action="store_true", help="time opbuild and nothing else")
    parser.add_argument("--tiny", action="store_true", help="small models, to try the script out")
    parser.add_argument("--json", help="also write the figures to this file")
    options = parser.parse_args()
    compiled = [] if options.no_compile or options.alone else options.models
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        results = Run(options.models, caches, options.tiny)
        for name in compiled:
            results.begin_cold(name, "torch.compile")
        for name in options.models:
            results.begin_cold(name, "opbuild")
            results.await_cold(name, "opbuild")
        for name in compiled:
            results.await_cold(name, "torch.compile")
        for name in options.models:
            if options.alone:
                results.time_fresh(name, "opbuild")
                continue
            results.find_reference(name)
            if name in compiled:
                results.time_compiled(name)
            for way in ("eager", "graph only", "opbuild"):
                results.time_fresh(name, way)
    machine = describe_machine()
    print(machine, render(results.table), sep="\n")
    if options.json:
        with open(options.json, "w") as file:
            json.dump({"version": 1, "machine": machine, "models": results.table}, file, indent=1)


if __name__ == "__main__":
    main()
