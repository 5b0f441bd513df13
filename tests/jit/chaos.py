"""Loaders racing one another while they are killed, their sources edited and their cache pruned.

For a long run:  python -m tests.jit.chaos --loads 1000 --seed 1
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from opbuild.jit.cache import pruning
from tests.jit.project import SOURCE, Project

HANG_S = 600


class Chaos:
    """Time is counted in loaders started, so that a seed's events do not depend on the machine."""

    def __init__(self, folder, seed):
        self.project, self.random = Project(folder), random.Random(seed)
        self.values = {"header": [1], "source": [0]}
        self.running = {}
        self.counts = Counter()

    def start(self):
        since = {file: len(values) - 1 for file, values in self.values.items()}
        self.running[self.project.start()] = (time.monotonic(), since)

    def edit(self):
        file = self.random.choice(["header", "source"])
        if file == "header":
            value = self.random.randint(1, 9)
            self.project.set_value(value)
        else:
            value = self.random.randint(0, 9) * 10
            draft = self.project.source.with_suffix(".draft")
            draft.write_text(SOURCE.replace("VALUE", f"VALUE + {value}"))
            draft.replace(self.project.source)
        self.values[file].append(value)
        self.counts["edits"] += 1

    def kill(self):
        # Half of the kills go to whoever is compiling, which is where they can do harm.
        notes = "".join(read(note) for note in self.project.cache.glob("locks/*.json"))
        holders = [process for process in self.running if f'"pid": {process.pid},' in notes]
        aim, pick = self.random.random() < 0.5, self.random.random()
        victims = holders if aim and holders else list(self.running)
        victims[int(pick * len(victims))].kill()

    def prune(self):
        pruning.prune(self.project.cache, max_size=self.random.choice([0, 100_000]))
        self.counts["prunes"] += 1

    def collect(self):
        for process, (began, since) in list(self.running.items()):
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
            header, source = (self.values[file][since[file] :] for file in ("header", "source"))
            assert int(output) % 10 in header, (output, header)
            assert int(output) // 10 * 10 in source, (output, source)
            self.counts["loads"] += 1

    def run(self, loads, loaders=16):
        try:
            while self.counts["loads"] + len(self.running) < loads or self.running:
                if len(self.running) < min(loaders, loads - self.counts["loads"]):
                    self.start()
                    for event, chance in ((self.kill, 0.15), (self.edit, 0.08), (self.prune, 0.06)):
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
        assert self.project.load() == self.values["header"][-1] + self.values["source"][-1]
        assert {entry.state for entry in pruning.list_entries(self.project.cache)} == {"ok"}
        return {**self.counts, "compiles": self.project.compiles}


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
