"""How a warm load grows with the op and with the cache. Needs no GPU.

    python benchmarks/cache.py [--size 30]

Each row is one way to grow, at a size and at ten times that size. A load is timed in a new process,
imports included. The library is compiled once, and published again under each key.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SOURCE = """#include <opbuild/op.h>
int64_t answer() { return 42; }
OPBUILD_EXPORT(answer);
"""
WAYS = {
    "sources": "each in a folder of its own",
    "headers": "in one folder",
    "folders": "on the include path, with five headers each",
    "edits": "of one header, each with its entry",
    "lists": "edits that each included another header",
}


def builder_in(folder: Path) -> Any:
    import opbuild  # Here, because it is part of what is timed.

    class AnswerBuilder(opbuild.OpBuilder):
        NAME = "answer"

        def __init__(self) -> None:
            self.files = (folder / "sources").read_text().splitlines()
            self.folders = (folder / "folders").read_text().splitlines()

        def sources(self) -> list[str]:
            return self.files

        def include_paths(self) -> list[str]:
            return self.folders

    return AnswerBuilder()


def write(path: Path, text: str = "") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def fill(folder: Path, way: str, size: int, library: Path) -> None:
    """Write an op that has grown in one way, and the cache that its builds would have left."""
    from opbuild import Compiled
    from opbuild.jit.cache import key, reader, store
    from opbuild.jit.cache.watch_list import watch_list

    def many(of: str) -> range:
        return range(size if way == of else 0)

    config = folder / "op/config.h"
    sources = [write(folder / "op/answer.cpp", f'#include "config.h"\n{SOURCE}')]
    sources += [write(folder / f"part{i}/part.cpp", f"int part{i};") for i in many("sources")]
    headers = [write(folder / f"op/{i}.h") for i in many("headers")]
    headers += [write(folder / f"in{i}/{i}_{j}.h") for i in many("folders") for j in range(5)]
    write(folder / "sources", "".join(f"{source}\n" for source in sources))
    write(folder / "folders", "".join(f"{folder}/in{i}\n" for i in many("folders")))
    system = reader.read_manifest(library.parent)["watched"]["system_headers"].splitlines()
    store.prepare(folder / "cache")
    for edit in many("edits") or many("lists") or [0]:
        read = [write(folder / f"op/{edit}.h")] if way == "lists" else headers
        write(config, "".join(f'#include "{header.name}"\n' for header in read) + f"// {edit}\n")
        builder = builder_in(folder)
        spec, compiled = builder.spec(), Compiled(library, (), [config, *read], system)
        recipe, watched = key.recipe_of(spec, builder.compiler()), watch_list(spec, compiled)
        sums = key.header_checksums(spec, watched)
        store.publish(folder / "cache", spec, recipe, watched, sums, compiled)


def warm_ms(folder: Path) -> float:
    environment = os.environ | {"OPBUILD_CACHE_DIR": str(folder / "cache"), "OPBUILD_NO_JIT": "1"}
    command = [sys.executable, __file__, "--measure", str(folder)]
    return float(subprocess.check_output(command, env=environment)) * 1e3


def compare(top: Path, size: int, repeats: int) -> None:
    import compileall

    import opbuild

    compileall.compile_dir(Path(opbuild.__file__).parent, quiet=2)  # As pip does on installing.
    os.environ["OPBUILD_CACHE_DIR"] = str(top / "cache")
    write(top / "sources", str(write(top / "answer.cpp", SOURCE)))
    write(top / "folders")
    library = builder_in(top).build()
    print(f"{'':9}{f'ms at {size}':>12}{f'ms at {10 * size}':>12}{'ratio':>8}")
    for way, meaning in WAYS.items():
        folders = [top / f"{way}{count}" for count in (size, 10 * size)]
        for folder, count in zip(folders, (size, 10 * size), strict=True):
            fill(folder, way, count, library)
        samples = [[warm_ms(folder) for folder in folders] for _ in range(repeats)]
        small, large = map(statistics.median, zip(*samples, strict=True))
        print(f"{way:9}{small:12.1f}{large:12.1f}{large / small:8.2f}  {meaning}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        began = time.perf_counter()
        if builder_in(options.measure).load().answer() != 42:
            raise SystemExit("wrong result")
        print(time.perf_counter() - began)
        return
    with tempfile.TemporaryDirectory() as name:
        compare(Path(name), options.size, options.repeats)


if __name__ == "__main__":
    main()
