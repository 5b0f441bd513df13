"""cuBLAS and the like, from a toolkit or from NVIDIA's wheels.

The wheels have libcublas.so.13 and no libcublas.so, in folders that no tool searches.
"""

from __future__ import annotations

import ctypes
import glob
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opbuild.jit import flags, torch_install
from opbuild.jit.native import tool_choice

if TYPE_CHECKING:
    from opbuild.jit.native.toolchain import Toolkit


def _wheel_folders() -> list[Path]:
    patterns = (os.path.join(glob.escape(os.path.abspath(p)), "nvidia/*/lib") for p in sys.path)
    return [Path(folder) for pattern in patterns for folder in sorted(glob.glob(pattern))]


def folders(toolkit: Toolkit) -> list[Path]:
    """The toolkit's own, and then those of the wheels for its major version."""
    found = [toolkit.library_dir]
    for folder in _wheel_folders():
        # Since CUDA 13 most wheels share a folder that names it. The others came with torch.
        named = re.fullmatch(r"cu(\d+)", folder.parent.name)
        major = int(named[1]) if named else (torch_install.cuda_version() or (0,))[0]
        if major == toolkit.version[0]:
            found.append(folder)
    return list(dict.fromkeys(found))


def located(ldflags: Sequence[str], toolkit: Toolkit) -> dict[str, Path]:
    """The shared library that each -l flag means, if it is NVIDIA's and no -L has another."""
    wanted = [flag for flag in ldflags if re.fullmatch(r"-l[\w-]+", flag) and flag != "-lcudart"]
    places = folders(toolkit) if wanted else []
    found = {}
    for flag in wanted:
        name = f"lib{flag[2:]}"
        named = (Path(f, name + s) for f in flags.library_dirs(ldflags) for s in (".so", ".a"))
        theirs = next(filter(Path.exists, named), None)
        ours = next((file for f in places for file in sorted(f.glob(f"{name}.so*"))), None)
        if ours and (theirs is None or theirs.parent.samefile(ours.parent)):
            found[flag] = ours
    return found


def resolved(ldflags: Sequence[str], toolkit: Toolkit) -> list[str]:
    """The flags, such that the linker and then the loader find those libraries."""
    libraries = located(ldflags, toolkit)
    result = [
        f"-l:{libraries[flag].name}"
        if flag in libraries and libraries[flag].suffix != ".so"
        else flag
        for flag in ldflags
    ]
    homes = list(dict.fromkeys(str(library.parent) for library in libraries.values()))
    result += [word for home in homes for word in ("-L", home)]
    if homes:
        # Any -rpath makes the linker ignore the variable.
        run_path = filter(None, [*homes, os.environ.get("LD_RUN_PATH")])
        result += ["-Xlinker", "-rpath", "-Xlinker", ":".join(run_path)]
    return result


def include_dirs(ldflags: Sequence[str], toolkit: Toolkit) -> list[Path]:
    """The headers of the libraries that come from wheels."""
    homes = dict.fromkeys(library.parent for library in located(ldflags, toolkit).values())
    return [home.with_name("include") for home in homes if home != toolkit.library_dir]


def preload(refusal: str) -> bool:
    """Open the library that the dynamic loader lacked, if this machine has it somewhere else."""
    lacking = re.search(r"\b(lib[\w.+-]+): cannot open shared object", refusal)
    places = _wheel_folders()
    if home := tool_choice.chosen_cuda_home():
        places += [Path(home[1], "lib64"), Path(home[1], "lib")]
    for place in places:
        if lacking and (place / lacking[1]).is_file():
            try:
                ctypes.CDLL(str(place / lacking[1]))
                return True
            except OSError:
                continue
    return False
