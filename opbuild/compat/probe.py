"""Whether a C function links, asked of the linker that a build would use."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from opbuild import settings
from opbuild.errors import ToolchainError
from opbuild.jit import flags
from opbuild.jit.native import cuda_libraries, tool_choice, toolchain

# Some builders probe at every load().
_linked: set[tuple[str, ...]] = set()


def search_flags(method: str) -> list[str]:
    """Where the user's variables say that libraries are, for one of a builder's lists.

    DeepSpeed tells its users to set CFLAGS and LDFLAGS for a library outside the usual places.
    """
    if method == "extra_ldflags":
        return tool_choice.command_from("LDFLAGS")
    given = [*tool_choice.command_from("CFLAGS"), *tool_choice.command_from("CPPFLAGS")]
    return [f"-I{Path(folder).absolute()}" for folder in flags.include_dirs(given)]


def link_failure(function: str, ldflags: Sequence[str], cuda: bool) -> str | None:
    """What the linker says against a call of the function, or None if it links."""
    try:
        tools = toolchain.find_toolchain(cuda)
    except ToolchainError as error:
        return str(error)
    link = list(ldflags)
    if tools.toolkit:
        folder = tools.toolkit.library_dir
        link = [*cuda_libraries.resolved(link, tools.toolkit), f"-L{folder}", f"-L{folder}/stubs"]
        # A build links the runtime itself, and NVIDIA's wheels have it under no plain name.
        link = ["-lcudart_static" if flag == "-lcudart" else flag for flag in link]
    question = (function, settings.text("LIBRARY_PATH"), *tools.host.command, *link)
    if question in _linked:
        return None
    with tempfile.TemporaryDirectory() as work:
        source = Path(work, "probe.cpp")
        source.write_text(
            f'extern "C" char {function}();\nchar probe() {{ return {function}(); }}\n'
        )
        # A library, as an op is: a program would also need all that these libraries need.
        command = [*tools.host.command, "-fno-builtin", "-fPIC", "-shared", "-Wl,--no-undefined"]
        status, output = toolchain.run_tool([*command, str(source), "-o", f"{work}/probe", *link])
    if status:
        return output
    _linked.add(question)
    return None
