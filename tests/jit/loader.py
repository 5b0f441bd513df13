"""A user's program: loads the op that its argument describes, and prints the answer."""

import json
import sys

import opbuild

described = json.loads(sys.argv[1])
exec(described.pop("before", ""))
base = opbuild.CUDAOpBuilder if described["sources"][0].endswith(".cu") else opbuild.OpBuilder
name = described.pop("NAME")
members = {key: lambda self, value=value: value for key, value in described.items()}
builder = type("AnswerBuilder", (base,), members)(name)
try:
    print(builder.load().answer())
except opbuild.OpBuildError as error:
    sys.exit(f"{type(error).__name__}: {error}")
