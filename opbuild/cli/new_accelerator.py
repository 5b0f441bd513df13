"""`opbuild new accelerator`: an installable back end to start from."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from opbuild.cli import arguments
from opbuild.cli.scaffold import write_project
from opbuild.errors import InputError
from opbuild.plugin import entry_points

_TEMPLATES = Path(__file__).with_name("accelerator_template")
_FILES = {
    "pyproject.toml": "pyproject.toml.tmpl",
    "README.md": "README.md.tmpl",
    "src/$package/__init__.py": "accelerator.py.tmpl",
    "src/$package/builders/__init__.py": "builders.py.tmpl",
    "tests/test_conformance.py": "test_conformance.py.tmpl",
}


def _names(typed: str) -> dict[str, str]:
    name = typed.strip().lower()
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise InputError(
            f"{typed!r} cannot name an accelerator. Start with a letter, and use ASCII letters and "
            "digits, with single '-' or '_' between words: for example 'acme-npu'."
        )
    words = re.split("[-_]", name)
    distribution = "-".join(["opbuild", *words])
    for plugin in entry_points.installed(entry_points.ACCELERATOR_GROUP, name):
        if entry_points.normalise(plugin.distribution) != entry_points.normalise(distribution):
            raise InputError(
                f"{plugin.distribution} already has an accelerator called {name!r}. "
                "Choose another name."
            )
    return {
        "name": name,
        "distribution": distribution,
        "package": "_".join(["opbuild", *words]),
        "title": "".join(word.capitalize() for word in words),
    }


def new_accelerator(
    name: Annotated[str, typer.Argument(help="What users will select it by, such as 'acme-npu'.")],
    directory: Annotated[
        Path,
        typer.Option(
            "--dir",
            parser=arguments.folder,
            metavar="DIR",
            help="Where to make the package's folder, opbuild-NAME.",
        ),
    ] = Path(),
) -> None:
    """Write an installable accelerator package that passes `opbuild check`."""
    names = _names(name)
    target = directory / names["distribution"]
    write_project(target, _TEMPLATES, _FILES, names)
    location = shlex.quote(str(target if target.is_absolute() else f"./{target}"))
    typer.echo(
        f"Wrote {target}. Next:\n  pip install -e {location}\n  opbuild check {names['name']}"
    )
