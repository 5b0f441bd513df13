"""compile_commands.json, for clangd and the other tools that read code through clang."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from opbuild.errors import InputError
from opbuild.jit import flags, targets
from opbuild.jit.native import option_files, tool_choice
from opbuild.jit.native.commands import TORCH_NVCC_FLAGS, Commands
from opbuild.jit.native.toolchain import toolchain_for
from opbuild.jit.spec import BuildSpec

NAME = "compile_commands.json"
# clang's CUDA prelude includes these, and a toolkit may lack them. Nothing needs what they hold.
_STAND_INS = ("curand_mtgp32_kernel.h", "texture_fetch_functions.h")


class _ForClang(Commands):
    """The flags that decide what the code means, as clang spells them, with the real paths."""

    def alias(self, path: str | Path) -> str:
        return str(path)

    def _macros_to_header(self, given: Iterable[str], name: str = "") -> list[str]:
        return list(given)

    @staticmethod
    def _family_flags(family: str) -> list[str]:
        return []

    def arguments(self, source: Path) -> list[str]:
        if source.suffix == ".cu":
            command = self._cuda()
        else:
            count = len(tool_choice.split_command(list(self.tools.host.command))[0])
            command = self.cxx()[count - 1 :]  # Without a launcher such as ccache.
        # For omp.h, and for a compiler whose library clang would not find by itself.
        spare = [f"-idirafter{folder}" for folder in self.tools.host.include_dirs]
        spare.append("-D__malloc__(...)=__malloc__")  # In gcc's omp.h, and new to clang.
        return [*command, *spare, "-c", str(source)]

    def _cuda(self) -> list[str]:
        spec, toolkit = self.spec, self.tools.toolkit
        assert toolkit is not None
        for name in _STAND_INS:
            (self.folder / name).touch()
        # clang takes a folder for a toolkit only if it is laid out as NVIDIA's installer does it.
        home = self.folder / "cuda"
        for name in ("bin", "lib", "nvvm/libdevice"):
            (home / name).mkdir(parents=True, exist_ok=True)
        (home / "include").unlink(missing_ok=True)
        (home / "include").symlink_to(toolkit.include_dir)
        (major, minor), kind, _ = targets.split_arch(spec.cuda_archs[0])
        command = ["clang++", "-xcuda", f"--cuda-path={home}", "-nocudalib"]
        command += [f"--cuda-gpu-arch=sm_{major}{minor}{kind}", "--no-cuda-version-check"]
        # Told nothing, a clang older than the toolkit parses <<<...>>> as in CUDA 9.
        command += ["-Wno-unknown-cuda-version", "-Xclang", "-target-sdk-version=11.0"]
        command += [f"-idirafter{self.folder}", *(TORCH_NVCC_FLAGS if spec.links_torch else ())]
        given = [*spec.nvcc_args, *option_files.named_in(spec.nvcc_args)]
        user, before = [], ""
        for flag, path in flags.split_paths(given):
            if path is not None and flag != "-L":
                user += [flag, path]
            elif flag.startswith(("-D", "-U", "-I", "-std=", "--std=")) or before in ("-D", "-U"):
                user.append(flag)
            before = flag
        return [*command, *self._standard(user), *self._common, *user]


def write(specs: Iterable[BuildSpec], folder: Path) -> list[Path]:
    """Add the sources to the folder's database, each as its first spec has it, and return them."""
    path = folder / NAME
    kept = _read(path)
    # Beside clangd's own index, which projects already have git ignore.
    support = folder / ".cache/opbuild"
    support.mkdir(parents=True, exist_ok=True)
    added: dict[Path, dict[str, Any]] = {}
    for spec in specs:
        if sources := [source for source in spec.sources if source not in added]:
            commands = _ForClang(spec, toolchain_for(spec), support)
            for source in sources:
                arguments = commands.arguments(source)
                added[source] = {
                    "directory": str(folder),
                    "file": str(source),
                    "arguments": arguments,
                }
    others = [item for item in kept if Path(item["directory"], item["file"]) not in added]
    real = path.resolve()  # CMake users link it to their build folder.
    draft = real.with_name(f".{NAME}.{os.getpid()}")
    draft.write_text(json.dumps([*others, *added.values()], indent=1) + "\n", encoding="utf-8")
    draft.replace(real)
    return list(added)


def _read(path: Path) -> list[dict[str, Any]]:
    try:
        items = json.loads(path.read_bytes().strip() or b"[]")
        if isinstance(items, list) and all(Path(i["directory"], i["file"]) for i in items):
            return items
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(
        f"{path} is not a list of compile commands, so nothing was added to it. "
        "Move it away, or name another folder with --out."
    )
