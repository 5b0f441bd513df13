"""The installed DeepSpeed, with its base classes swapped as docs/migrating.md says."""

import os
import shutil
import sys
from pathlib import Path

from tests import ROOT, tools
from tests.package.test_install import run

SWAPS = {
    "ops/op_builder/builder.py": "from opbuild.compat import CUDAOpBuilder, OpBuilder",
    "accelerator/abstract_accelerator.py": "from opbuild.compat import DeepSpeedAccelerator",
}


def installed():
    """The folder that `make test` fills, or the one that OPBUILD_TEST_PEERS names."""
    peers = Path(os.environ.get("OPBUILD_TEST_PEERS") or Path(sys.prefix, "peers"))
    tools.require((peers / "deepspeed").is_dir(), "DeepSpeed: make .venv/peers")
    return peers


class Swapped:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(installed() / "deepspeed", folder / "deepspeed")
        for file, line in SWAPS.items():
            with open(folder / "deepspeed" / file, "a") as text:
                text.write(f"\n{line}\n")

    def python(self, *arguments, **env):
        path = os.pathsep.join(map(str, (self.folder, installed(), ROOT)))
        return run(sys.executable, *arguments, cwd=self.folder, PYTHONPATH=path, **env)

    def call(self, function, **env):
        """Run a function of a test module in a process that has this DeepSpeed."""
        code = f"from {function.__module__} import {function.__name__} as run; run()"
        return self.python("-c", code, **env)
