"""The public surface, as lines of text. To record new names:  python -m tests.package.public_api

Recording never drops a line, and widens a signature only if the recorded one still fits.
"""

import importlib
import inspect
from pathlib import Path

import typer.main

import opbuild
from opbuild.cli.app import app

RECORD = Path(__file__).with_name("public_api.txt")
PACKAGES = ("opbuild", "opbuild.models.fused", "opbuild.ops.attention")
OPS = ("attention", "diffusion_transformer", "inference", "spatial_inference", "video", "workspace")
P = inspect.Parameter


def recorded():
    """Name -> parameters, such as "x, scale=, *, fast=", or None for what is not called."""
    parts = (line.partition("(") for line in RECORD.read_text().splitlines())
    return {name: rest[:-1] if called else None for name, called, rest in parts}


def spelled(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    bare = [p.replace(annotation=P.empty, default=p.default if p.default is P.empty else 0)
            for p in parameters]  # fmt: skip
    return str(inspect.Signature(bare))[1:-1].replace("=0", "=")


def _members(name, value):
    if inspect.ismodule(value):
        yield name, None
        for member in value.__all__:
            yield from _members(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield name, spelled(value)
        yield from _attributes(name, value)
    else:
        yield name, spelled(value)


def _attributes(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("opbuild")]
    for member in {member for base in ours for member in vars(base) if member[0] != "_"}:
        yield f"{name}.{member}", spelled(getattr(kind, member, None))


def _commands(name, command):
    yield from ((f"{name} {o}", None) for p in command.params for o in p.opts if o[0] == "-")
    for word, inner in getattr(command, "commands", {}).items():
        yield f"{name} {word}", None
        yield from _commands(f"{name} {word}", inner)


def current():
    found = {}
    for name in PACKAGES:
        found.update(_members(name, importlib.import_module(name)))
    for name in ("Trainer", "Seq2SeqTrainer"):  # Their arguments are transformers' own.
        found[f"opbuild.deepcompile.{getattr(opbuild.deepcompile, name).__name__}"] = None
    for op in OPS:
        found.update(_attributes(f"op:{op}", type(opbuild.load_op(op, portable=True))))
    return found | dict(_commands("opbuild", typer.main.get_command(app)))


def _signature(text):
    return inspect.signature(eval(f"lambda {text.replace('=', '=0')}: None"))


def fits(old, new):
    """Whether every call that `old` takes means the same to `new`."""
    if old is None or new is None:
        return old is None
    before, after = (_signature(text).parameters.values() for text in (old, new))
    placed = [[p.name for p in ps if p.kind <= P.POSITIONAL_OR_KEYWORD] for ps in (before, after)]
    named = [{p.name for p in ps if p.kind in (P.POSITIONAL_OR_KEYWORD, P.KEYWORD_ONLY)}
             for ps in (before, after)]  # fmt: skip
    open_ends = [{p.kind for p in ps} & {P.VAR_POSITIONAL, P.VAR_KEYWORD} for ps in (before, after)]
    needed = [{p.name for p in ps if p.default is P.empty and p.kind not in ends}
              for ps, ends in zip((before, after), open_ends, strict=True)]  # fmt: skip
    return (
        placed[1][: len(placed[0])] == placed[0]
        and named[0] <= named[1]
        and open_ends[0] <= open_ends[1]
        and needed[1] <= needed[0]
    )


if __name__ == "__main__":
    names = recorded()
    names |= {name: new for name, new in current().items() if fits(names.get(name), new)}
    lines = (name if names[name] is None else f"{name}({names[name]})" for name in sorted(names))
    RECORD.write_text("".join(f"{line}\n" for line in lines))
