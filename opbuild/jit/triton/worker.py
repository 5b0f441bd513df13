"""Compiles one Triton kernel to a cubin, as a script in a process of its own.

That way builds run in parallel, a crash in LLVM is only a failed build, and the process that runs
the kernel never imports Triton. It reads request.json and writes its results beside it.
"""

from __future__ import annotations

import json
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any


def compile_kernel(request: dict[str, Any]) -> tuple[bytes, dict[str, Any]]:
    """The cubin, and what is needed to launch it."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from opbuild.jit.triton.source_import import import_sources

    kernel, sources = request["kernel"], [Path(source) for source in request["sources"]]
    function = getattr(import_sources(sources), kernel["function"], None)
    if not isinstance(function, triton.JITFunction):
        raise SystemExit(
            f"error: {sources[0]} has no function {kernel['function']} whose outermost decorator "
            "is @triton.jit."
        )
    types, constants = kernel["signature"], kernel["constants"]
    if sorted(function.arg_names) != sorted([*types, *constants]):
        raise SystemExit(
            f"error: {kernel['function']} takes {function.arg_names}, and each must be declared "
            f"once. The signature has {list(types)} and the constants have {list(constants)}."
        )
    signature, attributes, parameters = {}, {}, []
    for index, name in enumerate(function.arg_names):
        signature[name], _, multiple = types.get(name, "constexpr").partition(":")
        if name in types:
            parameters.append([name, signature[name], int(multiple or 1)])
        if multiple:
            attributes[index,] = [["tt.divisibility", int(multiple)]]
    _choose_assembler(request["capability"], request["newest cuda"])
    compiled = triton.compile(
        ASTSource(function, signature, constants, attributes),
        target=GPUTarget("cuda", request["capability"], 32),
        options=kernel["options"],
    )
    facts = compiled.metadata
    for feature, plain in (
        ("global_scratch_size", 0),
        ("profile_scratch_size", 0),
        ("num_ctas", 1),
        ("launch_cooperative_grid", False),
    ):
        if getattr(facts, feature, plain) != plain:
            raise SystemExit(
                f"error: {kernel['function']} has {feature}={getattr(facts, feature)}, which needs "
                "Triton's own launcher. Call it through the module that load() returns."
            )
    # Triton makes such a kernel a bare trap, and leaves it to its own launcher to refuse it.
    columns = getattr(facts, "tmem_size", None) or 0
    if columns > 512:
        raise SystemExit(
            f"error: {kernel['function']} needs {columns} columns of tensor memory, and the GPU "
            "has 512. Use smaller tiles."
        )
    # Triton appends pointers to scratch memory, and how many depends on its version.
    entry = re.search(r"\.entry\s+\w+\s*\(([^)]*)\)", compiled.asm["ptx"])
    ptx = re.search(r"^\.version (\d+)", compiled.asm["ptx"], re.MULTILINE)
    if entry is None or ptx is None:
        raise SystemExit(f"error: Triton {triton.__version__} wrote PTX that we cannot read.")
    return compiled.asm["cubin"], {
        "symbol": facts.name,
        "threads": facts.num_warps * 32,
        "shared": facts.shared,
        "dependent": bool(facts.launch_pdl),
        "parameters": parameters,
        "hidden": entry[1].count(".param") - len(parameters),
        "constants": constants,
        "triton": triton.__version__,
        "cuda": int(ptx[1]) + 4,  # PTX 8 came with CUDA 12.
    }


def _choose_assembler(capability: int, newest_cuda: int) -> None:
    """Take the other of the two ptxas that Triton ships, where its own choice is at fault.

    Triton 3.9 assembles for Hopper and later with ptxas 13, whose cubins a CUDA 12 driver refuses.
    Triton 3.6 assembles for Hopper with ptxas 12.8, which can leave a wgmma descriptor unset when
    tiles of two widths take turns at one address of shared memory. 12.9 gets those kernels right.
    """
    from triton import knobs
    from triton.backends.nvidia.compiler import get_ptxas

    def release(tool: Any) -> list[int]:
        return [int(number) for number in tool.version.split(".")]

    usual = get_ptxas(capability)
    if release(usual)[0] > newest_cuda or (capability, usual.version) == (90, "12.8"):
        shipped = knobs.nvidia.ptxas, getattr(knobs.nvidia, "ptxas_blackwell", usual)
        best = max((t for t in shipped if release(t)[0] <= newest_cuda), key=release, default=usual)
        os.environ["TRITON_PTXAS_PATH"] = os.environ["TRITON_PTXAS_BLACKWELL_PATH"] = best.path


def _kernel_files(sources: list[str]) -> list[str]:
    """The imported files that the kernel may draw on: its neighbours, and others with kernels."""
    import triton

    folder, kinds = Path(sources[0]).parent, (triton.JITFunction, triton.language.constexpr)
    files = []
    for name, module in list(sys.modules.items()):
        members = getattr(module, "__dict__", {})
        file = members.get("__file__")
        if not isinstance(file, str) or name.partition(".")[0] in ("triton", "torch"):
            continue
        near = Path(file).parent == folder or name.startswith("_opbuild_kernels_")
        if near or any(issubclass(type(member), kinds) for member in members.values()):
            files.append(file)
    return sorted(set(files) - set(sources))


def main() -> None:
    request = json.loads(Path("request.json").read_text(encoding="utf-8"))
    sys.path[:] = request["path"]
    import triton.runtime.cache

    # Triton would spend a second hashing itself, for the key of a cache that we throw away.
    triton.runtime.cache.triton_key = str
    try:
        cubin, launch = compile_kernel(request)
    except Exception as error:
        traceback.print_exc()
        raise SystemExit(f"error: {_explain(error, request['sources'])}") from None
    Path("kernel.cubin").write_bytes(cubin)
    Path("launch.json").write_text(json.dumps(launch), encoding="utf-8")
    Path("read.json").write_text(json.dumps(_kernel_files(request["sources"])), encoding="utf-8")


def _explain(error: BaseException, sources: list[str]) -> str:
    """The innermost fault, led by its file and line."""
    while hasattr(error.__cause__, "node") and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {error.msg}"
    # Triton's errors quote a function's text, and count lines from its `def`.
    text, node = getattr(error, "src", None), getattr(error, "node", None)
    if text and hasattr(node, "lineno"):
        for file in [*sources, *_kernel_files(sources)]:
            before, found, _ = Path(file).read_text(encoding="utf-8").partition(text.split("\n")[0])
            if found:
                line = before.count("\n") + getattr(node, "lineno", 1)
                cause = getattr(error, "error_message", None) or error.__cause__
                return f"{file}:{line}: {cause}\n{error}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in sources]
    place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else sources[0]
    return f"{place}: {type(error).__name__}: {error}"


if __name__ == "__main__":
    main()
