"""`opbuild new op`: an installable op with its tests, to start from."""

import importlib.util
import keyword
import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from opbuild.cli import arguments, output
from opbuild.cli.scaffold import write_project
from opbuild.errors import InputError

_TEMPLATES = Path(__file__).with_name("op_template")
_FILES = {
    "README.md": "README.md.tmpl",
    "pyproject.toml": "pyproject.toml.tmpl",
    "src/$name/__init__.py": "op.py.tmpl",
    "src/$name/cpu.cpp": "cpu.cpp.tmpl",
    "src/$name/cuda.cu": "cuda.cu.tmpl",
    "src/$name/element.h": "element.h.tmpl",
    "tests/test_$name.py": "test.py.tmpl",
}
# Names that the generated files, or `torch.ops`, use for something else.
_TAKEN = ("aten", "float", "gradients", "list", "name", "prim", "prims", "tuple")


def new_op(
    name: Annotated[str, typer.Argument(help="Its package and function, such as 'fused_scale'.")],
    directory: Annotated[
        Path,
        typer.Option(
            "--dir",
            parser=arguments.folder,
            metavar="DIR",
            help="Where to make the op's folder, NAME.",
        ),
    ] = Path(),
) -> None:
    """Write a package that holds an op: CPU and CUDA kernels, a backward and tests."""
    name = name.replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or keyword.iskeyword(name):
        raise InputError(
            f"{name!r} cannot name an op. Use lower-case ASCII words joined by '_', and no Python "
            "keyword: for example 'fused_scale'."
        )
    target = directory / name
    other = importlib.util.find_spec(name)
    if name in _TAKEN or (other and other.origin and not target.exists()):
        raise InputError(f"{name!r} is taken by a module or by the op's own code. Choose another.")
    write_project(
        target, _TEMPLATES, _FILES, {"name": name, "distribution": name.replace("_", "-")}
    )
    location = shlex.quote(str(target if target.is_absolute() else f"./{target}"))
    output.say(f"Wrote {target}: {', '.join(_FILES).replace('$name', name)}")
    output.say(f"Build and test it with: python -m pytest {location}")
