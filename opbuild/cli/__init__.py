"""The `opbuild` command."""

import io
import sys
from collections.abc import Sequence

from opbuild.errors import InputError, OpBuildError, UnknownOpError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 0, 1 if it failed, 2 if it was misused, or 130 on Ctrl-C."""
    from opbuild.cli import output
    from opbuild.cli.app import app

    argv = sys.argv[1:] if argv is None else list(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path may hold any bytes.
    try:
        app(args=argv, prog_name="opbuild")
    except Exception as error:
        if "--json" in argv:
            output.print_json(error=output.error_record(error))
        if not isinstance(error, OpBuildError):
            raise
        output.print_error(error)
        sys.exit(2 if isinstance(error, InputError | UnknownOpError) else 1)
