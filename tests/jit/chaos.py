"""Loaders racing one another while they are killed, their inputs edited and their cache pruned.

The op has two variants, a header, two sources and an archive. Each gives one digit of its answer.

For a long run:  python -m tests.jit.chaos --loads 1000 --seed 1
"""

import argparse
import contextlib
import random
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from opbuild.jit.cache import pruning
from tests.jit.project import Project, script

HANG_S = 600
DIGITS = ("header", "source", "other source", "archive")
# A plain library, which compiles in a moment: the time goes to the races.
MAIN = """#include "value.h"
int other();
extern "C" int archived();
extern "C" int answer() {
  return VALUE + 10 * %d + 100 * other() + 1000 * archived() + 10000 * VARIANT;
}
"""


class Chaos:
    """Time is counted in loaders started, so that a seed's events do not depend on the machine."""

    def __init__(self, folder, seed):
        self.project, self.random = Project(folder), random.Random(seed)
        self.other = self.project.source.with_name("other.cpp")
        for value in range(10):
            script(folder / f"{value}.c", f"int archived(void) {{ return {value}; }}")
            command = f"gcc -fPIC -c {value}.c && ar rcs {value}.a {value}.o"
            subprocess.run(command, shell=True, cwd=folder, check=True)
        self.values = {file: [] for file in DIGITS}
        for file in DIGITS:
            self.write(file, 1)
        self.running = {}
        self.counts = Counter()

    def start(self):
        since = {file: len(values) - 1 for file, values in self.values.items()}
        variant = self.random.randint(1, 2)
        # Some loaders prune the cache by themselves, down to about two builds.
        limit = {"OPBUILD_CACHE_LIMIT": self.random.choice([None, None, None, "60K"])}
        process = self.project.start(limit, **self.members(variant))
        self.running[process] = (time.monotonic(), since, variant)

    def members(self, variant):
        return {
            "sources": [self.project.source, self.other],
            "extra_ldflags": [f"-Wl,-L{self.project.folder}", "-larchived"],
            "before": f"opbuild.OpBuilder.bind = lambda self: self.kernels(VARIANT={variant})",
        }

    def write(self, file, value):
        folder = self.project.folder
        path, content = {
            "header": (self.project.header, b"#define VALUE %d\n" % value),
            "source": (self.project.source, MAIN.encode() % value),
            "other source": (self.other, b"int other() { return %d; }\n" % value),
            "archive": (folder / "libarchived.a", (folder / f"{value}.a").read_bytes()),
        }[file]
        (folder / "draft").write_bytes(content)
        (folder / "draft").replace(path)
        self.values[file].append(value)

    def edit(self):
        self.write(self.random.choice(DIGITS), self.random.randint(0, 9))
        self.counts["edits"] += 1

    def kill(self):
        # Half of the kills go to whoever is compiling, which is where they can do harm.
        notes = "".join(read(note) for note in self.project.cache.glob("locks/*.json"))
        holders = [process for process in self.running if f'"pid": {process.pid},' in notes]
        aim, pick = self.random.random() < 0.5, self.random.random()
        victims = holders if aim and holders else list(self.running)
        victims[int(pick * len(victims))].kill()

    def prune(self):
        pruning.prune(self.project.cache, max_size=self.random.choice([0, 40_000]))
        self.counts["prunes"] += 1

    def damage(self):
        """Spoil an object file or the running total of the cache's size."""
        cache, pick = self.project.cache, self.random.random()
        with contextlib.suppress(OSError):
            files = [cache / "usage.json", *sorted(cache.glob("objects/entries/*/object.o"))]
            with open(files[int(pick * len(files))], "r+b") as file:
                file.truncate(20)
            self.counts["damage"] += 1

    def collect(self):
        for process, (began, since, variant) in list(self.running.items()):
            assert time.monotonic() - began < HANG_S, f"loader {process.pid} hangs"
            if process.poll() is None:
                continue
            del self.running[process]
            output, errors = process.communicate()
            if process.returncode == -9:
                self.counts["kills"] += 1
                continue
            assert process.returncode == 0, errors
            # Right means: what each file held at some time while the loader ran.
            held = [*(self.values[file][since[file] :] for file in DIGITS), [variant]]
            pairs = zip(digits_of(output), held, strict=True)
            assert all(digit in values for digit, values in pairs), (output, held)
            self.counts["loads"] += 1

    def run(self, loads, loaders=16):
        events = {self.kill: 0.15, self.edit: 0.08, self.prune: 0.06, self.damage: 0.03}
        try:
            while self.counts["loads"] + len(self.running) < loads or self.running:
                if len(self.running) < min(loaders, loads - self.counts["loads"]):
                    self.start()
                    for event, chance in events.items():
                        if self.random.random() < chance:
                            event()
                else:
                    time.sleep(0.01)
                self.collect()
        finally:
            for process in self.running:
                process.kill()
        # Nothing that was left behind may block a load, or serve an old value.
        self.edit()
        digits = [self.values[file][-1] for file in DIGITS]
        assert digits_of(self.project.load(**self.members(1))) == [*digits, 1]
        assert {entry.state for entry in pruning.list_entries(self.project.cache)} == {"ok"}
        return {**self.counts, "compiles": self.project.compiles, "links": self.project.links}


def digits_of(answer):
    return [int(digit) for digit in reversed(f"{int(answer):05}")]


def read(path):
    try:
        return path.read_text()
    except OSError:
        return ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--loads", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        print(Chaos(Path(name), options.seed).run(options.loads))
