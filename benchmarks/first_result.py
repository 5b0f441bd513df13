"""Seconds from a loaded model to its first result after `optimize`, with no toolkit and no cache.

    python benchmarks/first_result.py [MODEL]
    MAX_JOBS=2 python benchmarks/first_result.py [MODEL]

This process may start no command that does not run Python, so nvcc, g++ and ninja are out of reach.
"""

import argparse
import logging
import os
import sys
import tempfile
from functools import partial

import torch

import opbuild

if __package__:
    from .architectures import TITLES, build, example_inputs, run
    from .timing import median_seconds, stopwatch
else:
    from architectures import TITLES, build, example_inputs, run
    from timing import median_seconds, stopwatch


class Warnings(logging.Handler):
    """`optimize` warns when an op did not build and the stock layers run in its place."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.said = []

    def emit(self, record):
        self.said.append(record.getMessage())


def refuse_other_programs(event, arguments):
    if event == "subprocess.Popen" and sys.executable not in arguments[1]:
        raise FileNotFoundError(f"{arguments[0]} is out of reach")


@torch.no_grad()
def measure(name, model, inputs):
    """Return the seconds to the first result, of the next call, which captures, and of a replay."""
    logging.getLogger("opbuild").addHandler(warnings := Warnings())
    sys.addaudithook(refuse_other_programs)
    with tempfile.TemporaryDirectory() as caches:
        for variable in ("OPBUILD_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = os.path.join(caches, variable)
        first = stopwatch(lambda: run(name, opbuild.optimize(model), inputs))
        if warnings.said:
            raise SystemExit("\n".join(warnings.said))
        call = partial(run, name, model, inputs)
        return first, stopwatch(call), median_seconds(call, rounds=21)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="sd15_unet", choices=TITLES)
    parser.add_argument("--tiny", action="store_true", help="a small model, to try the script")
    arguments = parser.parse_args()
    name, tiny = arguments.model, arguments.tiny
    first, second, warm = measure(name, build(name, tiny=tiny), example_inputs(name, tiny=tiny))
    jobs = os.environ.get("MAX_JOBS", len(os.sched_getaffinity(0)))
    print(
        f"{TITLES[name]}, {jobs} jobs: the first result in {first:.2f} s, the second in "
        f"{second:.2f} s more, then {1e3 * warm:.2f} ms each"
    )
