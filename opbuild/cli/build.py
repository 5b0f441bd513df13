"""`opbuild build`: compiling ahead of time, into the cache or a bundle."""

from __future__ import annotations

import shlex
import threading
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from opbuild import settings
from opbuild.cli import arguments, output
from opbuild.errors import AcceleratorError, BuildError, InputError
from opbuild.jit import progress
from opbuild.jit.cache import pruning
from opbuild.jit.shipping import bundle
from opbuild.jit.spec import BuildSpec, Compiler
from opbuild.plugin import builder_lookup, entry_points

if TYPE_CHECKING:
    from opbuild.authoring.builder import OpBuilder
    from opbuild.plugin.accelerator import Accelerator


def build(
    ops: arguments.OpsArgument = None,
    every: Annotated[bool, typer.Option("--all", help="Every op of the accelerator.")] = False,
    arch: Annotated[
        str | None,
        typer.Option(metavar="LIST", help='GPU targets, such as "8.0;9.0a". No GPU is needed.'),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            parser=arguments.folder,
            help="Make or extend a bundle there, instead of the cache.",
        ),
    ] = None,
    accelerator: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Whose ops; may be repeated. The default is cuda with --arch, and otherwise the "
            "one that opbuild selects.",
        ),
    ] = None,
    as_json: output.JsonOption = False,
) -> None:
    """Build ops with all their variants, in parallel."""
    if not ops and not every:
        raise InputError("Name the ops to build, or pass --all. `opbuild list` shows them.")
    began = time.perf_counter()
    root = settings.cache_dir() if out is None else settings.absolute(out)
    with output.stdout_reserved(), bundle.targeting(arch):
        units: dict[BuildSpec, bundle.Unit] = {}
        skipped: dict[str, str] = {}
        broken: list[bundle.Outcome] = []
        for owner in _accelerators(accelerator or [], arch):
            for_here = out is None and arch is None
            found, passed = _units(owner, ops or [], every, for_here, broken)
            units |= {unit.spec: unit for unit in found}
            skipped |= passed
        for name, reason in skipped.items():
            output.say(("skipped ", "yellow"), f"{name}: {reason}", stderr=True)
        outcomes = _build(list(units.values()), out, broken)
    if out is not None:
        pruning.prune(root)  # Takes away the locks.
    if as_json:
        output.print_json(dir=root, builds=[_record(o) for o in outcomes], skipped=skipped)
    else:
        _conclude(outcomes, root, out is not None, time.perf_counter() - began)
    if any(outcome.error for outcome in outcomes):
        raise typer.Exit(1)


def _accelerators(names: list[str], arch: str | None) -> list[Accelerator]:
    if names:
        return [arguments.accelerator_named(name) for name in names]
    selected = arguments.accelerator_named(None)
    if arch is None or selected.device_type == "cuda":
        return [selected]
    return [arguments.accelerator_named("cuda")]


def _units(
    owner: Accelerator, ops: list[str], every: bool, for_here: bool, broken: list[bundle.Outcome]
) -> tuple[list[bundle.Unit], dict[str, str]]:
    """What to build, and the ops that are passed over, with the reasons.

    A builder that raises is added to `broken`, and the others go on.
    """
    from opbuild.cli.status import incompatibility
    from opbuild.plugin import selection

    with selection.selected(owner):
        named = [kind for typed in ops for kind in arguments.builders_for(typed, owner)]
        if every and (failures := builder_lookup.scan_failures(owner)):
            raise AcceleratorError(
                f"--all would leave ops out: {failures[0]}\n"
                f"  Repair or uninstall {failures[0].distribution}, or name the ops to build."
            )
        units, skipped = [], {}
        for kind in dict.fromkeys([*named, *(arguments.all_builders(owner) if every else ())]):
            try:
                builder = arguments.instance_of(kind)
                if for_here and kind not in named and (reason := incompatibility(builder)):
                    skipped[builder.name] = reason
                elif found := bundle.units_of([builder]):
                    units += found
                else:
                    nothing = f"it has nothing to compile ahead of time for {owner.name}"
                    skipped[builder.name] = nothing
            except InputError:
                raise
            except entry_points.PLUGIN_FAULTS as error:
                broken.append(_failure(kind, error))
    return units, skipped


def _failure(kind: type[OpBuilder], error: BaseException) -> bundle.Outcome:
    if not isinstance(error, BuildError):
        place = traceback.extract_tb(error.__traceback__)[-1]
        error = BuildError(
            f"{kind.__name__} raised {entry_points.describe(error)}\n"
            f"  At {place.filename}:{place.lineno}. Repair the builder, or give it what it lacks."
        )
    unit = bundle.Unit(BuildSpec(kind.NAME or kind.__name__), Compiler(), ())
    return bundle.Outcome(unit, None, False, 0.0, error)


def _build(
    units: list[bundle.Unit], out: Path | None, broken: list[bundle.Outcome]
) -> list[bundle.Outcome]:
    console = output.console(stderr=True)
    columns = (SpinnerColumn(), "building", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", total=len(units) + len(broken))
    lock, causes = threading.Lock(), set[str]()

    def on_done(outcome: bundle.Outcome) -> None:
        spec = outcome.unit.spec
        took = f" in {outcome.seconds:.1f} s" if outcome.compiled else ""
        line = f"{_state(outcome):<7} {spec.name} {output.variant_text(spec.defines)}".rstrip()
        with lock:
            console.print(line + took, style="red" if outcome.error else None, soft_wrap=True)
            # A missing compiler or a syntax error fails every variant alike.
            cause = str(outcome.error).replace(spec.label, "").partition("\n")[0]
            if outcome.error and cause not in causes:
                causes.add(cause)
                console.print(f"{type(outcome.error).__name__}: {outcome.error}", soft_wrap=True)
            bar.advance(task)

    with bar, progress.muted():
        for outcome in broken:
            on_done(outcome)
        return [*broken, *bundle.build_units(units, out, on_done)]


def _state(outcome: bundle.Outcome) -> str:
    return "failed" if outcome.error else "built" if outcome.compiled else "reused"


def _record(outcome: bundle.Outcome) -> dict[str, object]:
    spec = outcome.unit.spec
    return {
        "name": spec.name,
        "variant": dict(spec.defines),
        "targets": spec.cuda_archs,
        "state": _state(outcome),
        "seconds": round(outcome.seconds, 3),
        "path": outcome.artifact,
        "error": outcome.error and output.error_record(outcome.error),
    }


def _conclude(outcomes: list[bundle.Outcome], root: Path, is_bundle: bool, seconds: float) -> None:
    states = [_state(outcome) for outcome in outcomes]
    tally = ", ".join(f"{states.count(state)} {state}" for state in ("built", "reused", "failed"))
    output.say(f"{tally} in {seconds:.1f} s, in {root}")
    if is_bundle and "failed" not in states:
        output.say(f"Use it with: OPBUILD_PREBUILT={shlex.quote(str(root))} OPBUILD_NO_JIT=1")
