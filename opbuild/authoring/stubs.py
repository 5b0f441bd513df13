"""A `.pyi` file for light functions, so that type checkers and editors know them."""

from __future__ import annotations

import ast
import inspect
import keyword
import re
from collections.abc import Mapping

from opbuild.authoring.exports import Export

HEADER = "# Written by `opbuild stubs`. Run it again when an export changes.\n"

# The binding's name for a type -> where a stub finds it.
_HOMES = {
    "Tensor": "torch",
    "dtype": "torch",
    "Sequence": "collections.abc",
    **dict.fromkeys(("bool", "float", "int", "list", "str", "tuple"), "builtins"),
}


def stub_text(exports: Mapping[str, Export]) -> str:
    used: dict[str, str] = {}

    def spelt(match: re.Match[str]) -> str:
        name = match[0].removeprefix("Mutable")
        if name in _HOMES:  # A function called `list` would hide the type.
            used[name] = f"_{name}_" if name in exports else name
        return used.get(name, name)

    def annotation(text: str) -> ast.expr:
        return ast.parse(re.sub(r"\w+", spelt, text), mode="eval").body

    functions = []
    for export in exports.values():
        if keyword.iskeyword(export.name):
            functions.append(f"# `{export.name}` is a keyword, so only getattr reaches it.")
            continue
        parameters = [
            inspect.Parameter(p.name, p.kind, default=_shown(p.default)) for p in export.parameters
        ]
        # A default of `...` prints as Ellipsis.
        plain = re.sub(r"=Ellipsis\b", "=...", str(inspect.Signature(parameters)))
        node = ast.parse(f"def {export.name}{plain}: ...").body[0]
        assert isinstance(node, ast.FunctionDef)
        arguments = (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
        for argument, parameter in zip(arguments, export.parameters, strict=True):
            argument.annotation = annotation(parameter.type.replace("list[", "Sequence["))
        node.returns = annotation(export.result)
        if export.doc:
            node.body = [ast.Expr(ast.Constant(export.doc.replace("\n", "\n    ")))]
        functions.append(ast.unparse(node))
    imports = sorted(
        f"from {_HOMES[name]} import {name}{'' if alias == name else f' as {alias}'}\n"
        for name, alias in used.items()
        if alias != name or _HOMES[name] != "builtins"
    )
    return HEADER + "".join(imports) + "".join(f"\n{text}\n" for text in functions)


def _shown(default: object) -> object:
    """A default as stubs give it: itself if it is a plain number or the like, or else `...`."""
    plain = re.fullmatch(r"None|True|False|-?\d[\d.e+-]*|'\w*'", repr(default))
    return default if plain or default is inspect.Parameter.empty else ...
