"""`opbuild list`: the ops of an accelerator."""

from opbuild.cli import arguments, output
from opbuild.plugin import builder_lookup


def list_ops(
    accelerator: arguments.AcceleratorOption = None, as_json: output.JsonOption = False
) -> None:
    """List an accelerator's ops, and where each comes from."""
    with output.stdout_reserved():
        owner = arguments.accelerator_named(accelerator)
        entries = sorted(owner.op_builders(), key=lambda entry: entry.name)
        failures = [str(failure) for failure in builder_lookup.scan_failures(owner)]
    # That a native op outranks its portable twin is no news.
    entries = [entry for entry in entries if not (entry.shadowed_by and entry.origin == "portable")]
    if as_json:
        ops = [
            {
                "name": entry.name,
                "builder": _reference(entry),
                "origin": entry.origin,
                "distribution": entry.distribution,
                "summary": _summary(entry),
                "shadowed_by": entry.shadowed_by and _reference(entry.shadowed_by),
            }
            for entry in entries
        ]
        output.print_json(accelerator=owner.name, ops=ops, failures=failures)
        return
    rows = [
        (
            entry.name,
            entry.builder.__name__,
            entry.distribution + " (portable)" * (entry.origin == "portable"),
            f"Hidden by {_reference(entry.shadowed_by)}." if entry.shadowed_by else _summary(entry),
        )
        for entry in entries
    ]
    output.print_table((f"Op on {owner.name}", "Builder", "From", "About"), rows)
    for failure in failures:
        output.say(("Not listed: ", "yellow"), failure, stderr=True)


def _reference(entry: builder_lookup.BuilderEntry) -> str:
    return f"{entry.builder.__module__}:{entry.builder.__name__}"


def _summary(entry: builder_lookup.BuilderEntry) -> str:
    return (entry.builder.__doc__ or "").strip().partition("\n")[0]
