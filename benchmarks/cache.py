"""A warm load from a cache of one entry, beside one from a cache of many. Needs no GPU.

    python benchmarks/cache.py [--entries 1000]

The many are the worst kind: builds of the same op and source, with another header each.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import opbuild
from opbuild.jit.cache import key, reader, store

SOURCE = """#include <opbuild/op.h>
#include "value.h"
int64_t answer() { return VALUE; }
OPBUILD_EXPORT(answer);
"""


class AnswerBuilder(opbuild.OpBuilder):
    NAME = "answer"

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def sources(self) -> list[Path]:
        return [self.folder / "answer.cpp"]


def fill(folder: Path, entries: int) -> None:
    """Compile once, then publish that library again under the keys of other headers."""
    (folder / "answer.cpp").write_text(SOURCE)
    (folder / "value.h").write_text("#define VALUE 42\n")
    os.environ["OPBUILD_CACHE_DIR"] = str(folder / "one")
    builder = AnswerBuilder(folder)
    library, spec = builder.build(), builder.spec()
    shutil.copytree(folder / "one", folder / "many")
    manifest = reader.read_manifest(library.parent)
    recipe, watched = manifest["recipe"], manifest["watched"]
    for i in range(entries - 1, -1, -1):
        (folder / "value.h").write_text("#define VALUE 42\n" + f"// {i}\n" * bool(i))
        headers = key.header_checksums(spec, watched)
        store.publish(folder / "many", spec, recipe, watched, headers, opbuild.Compiled(library))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--entries", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        began = time.perf_counter()
        if AnswerBuilder(options.measure).load().answer() != 42:
            raise SystemExit("wrong result")
        print(time.perf_counter() - began)
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fill(folder, options.entries)
        times: dict[str, list[float]] = {"one": [], "many": []}
        for which in [*times] * options.repeats:
            env = os.environ | {"OPBUILD_CACHE_DIR": str(folder / which), "OPBUILD_NO_JIT": "1"}
            output = subprocess.check_output([sys.executable, __file__, "--measure", name], env=env)
            times[which].append(float(output) * 1e3)
        print(f"{'entries':>8}{'warm ms':>10}{'ratio':>8}")
        for which, samples in times.items():
            median, count = statistics.median(samples), len(os.listdir(folder / which / "entries"))
            print(f"{count:8}{median:10.2f}{median / statistics.median(times['one']):8.2f}")


if __name__ == "__main__":
    main()
