"""A build with NVRTC. Each source and target is compiled twice, side by side: in earnest, and as
far as PTX with debug information, which tells the kernels' parameters.

The artifact is kernels.json, a list of images: a cubin or PTX file with its target and kernels.
"""

from __future__ import annotations

import codecs
import json
import marshal
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opbuild import settings
from opbuild.errors import BuildError, CompileError, ToolchainError
from opbuild.jit import flags, job_slots, pool, process, targets
from opbuild.jit.cache import key
from opbuild.jit.cache.watch_list import names_under, other_spellings
from opbuild.jit.compiler_output import Compiled, full_disk, with_colons
from opbuild.jit.nvrtc.installs import Nvrtc, find_nvrtc
from opbuild.jit.spec import BuildSpec

_STAND_INS = f"{key.BINDING_DIR}/nvrtc"
_ENTRY = re.compile(r"\.entry (\S+?)\s*\(([^)]*)\)")
_PARAMETER = re.compile(r"\.param [^,]*?\.[a-z]+(\d+) [^,\[]*(?:\[(\d+)\])?")
_CONSTANT = re.compile(r"\.(?:const|global) \.align \d+ \.u(\d+) (?!_Z)(\w+)(?: = (-?\d+))?;")
_HOST_CODE = re.compile(
    r'cannot open source file "(torch/|ATen/|c10/|Python\.h|opbuild/op\.h|iostream|vector|string)'
    r"|host function|<<<"
)

Json = dict[str, Any]


class _Call(NamedTuple):
    """One call of NVRTC."""

    name: str
    source: Path
    arch: str
    instances: Sequence[str]
    describe: bool


def compile_images(spec: BuildSpec, instances: Sequence[str], folder: Path) -> Compiled:
    nvrtc = find_nvrtc(spec.label)
    texts = {source: source.read_bytes().removeprefix(codecs.BOM_UTF8) for source in spec.sources}
    for source, text in texts.items():
        if b"\0" in text:
            raise CompileError(f"{source} holds zero bytes, as UTF-16 does. Save it as UTF-8.")
    units = [
        _Call(f"{i}-{_gpu_name(arch)}", source, arch, _declared_in(source, texts, instances), False)
        for i, source in enumerate(spec.sources)
        for arch in spec.cuda_archs
    ]
    calls = [*units, *(unit._replace(name=f"{unit.name}-G", describe=True) for unit in units)]
    results = pool.run_all(lambda call: _run(call, texts[call.source], spec, nvrtc, folder), calls)
    built, described = results[: len(units)], results[len(units) :]
    logs = dict.fromkeys(with_colons(result["log"]) for result in built)
    (folder / "build.log").write_text("".join(logs), encoding="utf-8")
    for call, result in zip(calls, results, strict=True):
        if "failure" in result:
            raise _failure(result, call, spec, nvrtc)

    images = []
    for unit, result, description in zip(units, built, described, strict=True):
        image = _image(unit, result, description["signatures"])
        files = {"cubin": result["cubin"]}
        if targets.split_arch(unit.arch)[2]:
            files["ptx"] = result["ptx"]
        for kind, code in files.items():
            (folder / f"{unit.name}.{kind}").write_bytes(code)
            arch = unit.arch if kind == "ptx" else unit.arch.removesuffix("+PTX")
            images.append({"file": f"{unit.name}.{kind}", "arch": arch, **image})
    (folder / "kernels.json").write_text(json.dumps(images), encoding="utf-8")
    own, others = _headers((path for result in built for path in result["opened"]), spec, nvrtc)
    return Compiled(
        folder / "kernels.json",
        extras=[folder / image["file"] for image in images],
        headers=own,
        system_headers=others,
        traits={"nvrtc": "{}.{}".format(*nvrtc.version)},
    )


def _gpu_name(arch: str) -> str:
    (major, minor), kind, _ = targets.split_arch(arch)
    return f"{major}{minor}{kind}"


def _declared_in(source: Path, texts: dict[Path, bytes], instances: Sequence[str]) -> list[str]:
    """An instance goes to the first source that declares its template, or else to the first."""

    def home(instance: str) -> Path:
        name = re.escape(instance.partition("<")[0].rpartition(":")[2].strip().encode())
        declared = re.compile(rb"__global__[^;{]*\b" + name + rb"\s*\(")
        return max(texts, key=lambda path: bool(declared.search(texts[path])))

    return [instance for instance in instances if home(instance) == source]


def _options(call: _Call, spec: BuildSpec, nvrtc: Nvrtc) -> list[str]:
    given = [flag + (path or "") for flag, path in flags.split_paths(spec.nvcc_args)]
    given = [re.sub("^-include(?=.)", "--pre-include=", flag) for flag in given]
    options = ["--minimal", "--device-as-default-execution-space"]
    if not any(flag.startswith(("-std", "--std")) for flag in given):
        options.append("-std=c++17")
    if nvrtc.version >= (12, 9):
        options.append("--no-cache")  # Its cache would start the driver, and we have our own.
    if call.describe:
        options += [f"-arch=compute_{_gpu_name(call.arch)}", "-G", "-w"]
    else:
        options += [f"-arch=sm_{_gpu_name(call.arch)}", "-Xcudafe=--trace_includes"]
        options += ["--ptxas-options=-v", *["-lineinfo"] * settings.debugging(spec.name)]
        if call.arch.startswith("9."):
            # NVRTC keeps every constexpr as a variable, and their addresses would fill a bank of
            # constant memory that nothing reads. No other GPU has run code built this way.
            options.append("--ptxas-options=--position-independent-code=false")
    options += [f"-D{name}={value}" for name, value in spec.defines]
    options += [*(f"-I{path}" for path in spec.include_paths), *given]
    return options + [f"-I{path}" for path in (key.BINDING_DIR, _STAND_INS, *nvrtc.include_dirs)]


def _run(call: _Call, text: bytes, spec: BuildSpec, nvrtc: Nvrtc, folder: Path) -> Json:
    request = {
        "libraries": [str(nvrtc.builtins), str(nvrtc.library)],
        "path": os.fsencode(call.source),
        "text": text,
        "options": list(map(os.fsencode, _options(call, spec, nvrtc))),
        "instances": [instance.encode() for instance in call.instances],
        "describe": call.describe,
    }
    (folder / f"{call.name}.request").write_bytes(marshal.dumps(request))
    # These would change the output without changing the key.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("NVRTC", "NV_NVVM"))}
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("worker.py")), call.name]
    with job_slots.reserve(1, job_slots.LIGHT_JOB_BYTES):
        status, output = process.run(command, folder, environment)
    if full := full_disk(output, spec.label, folder):
        raise full
    if status < 0:
        hint = "Lower MAX_JOBS if memory ran out." if status == -9 else "Try another NVRTC."
        raise CompileError(f"{nvrtc} died of signal {-status} on {spec.label}.\n  {hint}")
    if status:
        said = output.strip().rpartition("\n")[2]
        raise ToolchainError(f"{nvrtc} does not work: {said}\n  Install it again.")
    result: Json = marshal.loads((folder / f"{call.name}.result").read_bytes())
    return result | {"opened": [line.lstrip(" ") for line in output.split("\n")]}


def _failure(result: Json, call: _Call, spec: BuildSpec, nvrtc: Nvrtc) -> BuildError:
    log = with_colons(result["log"])
    if "--gpu-architecture" in log:
        return ToolchainError(
            f"{nvrtc} cannot build {spec.label} for {call.arch}.\n"
            "  Take it out of TORCH_CUDA_ARCH_LIST, or install a torch whose CUDA has it."
        )
    lines = log.splitlines() or [result["failure"]]
    at = next((i for i, line in enumerate(lines) if re.match(r"\S.*\b(error|fatal)", line)), 0)
    shown = "\n".join(line[:400] for line in lines[at : at + 3])
    remedy = "Fix this and load it again."
    if shown.startswith("__nv_name_map"):
        shown = shown.partition("\n")[0].partition(" ")[2]
        remedy = f"Check the template instances: {', '.join(call.instances)}."
    elif "\ufeff" in shown:
        remedy = "NVRTC takes no byte order mark in a header. Save it as UTF-8 without one."
    elif _HOST_CODE.search(shown):
        remedy = "NVRTC takes device code alone. For host code, use a CUDAOpBuilder."
    elif "unrecognized option" in shown:
        remedy = "NVRTC takes fewer options than nvcc, each as one item: correct nvrtc_args."
    return CompileError(f"{shown}\n  {spec.label} did not compile. {remedy}")


def _image(unit: _Call, result: Json, signatures: Json) -> Json:
    ptx = re.sub("//.*", "", result["ptx"].decode(errors="replace"))
    # A function that was not inlined may wait for any of the kernels.
    bodies = re.split(r"(?=\.entry |\.func )", ptx)
    waiting = [body.partition("(")[0] for body in bodies if "griddepcontrol.wait" in body]
    kernels = {}
    for symbol, declared in _ENTRY.findall(ptx):
        name, parameters = signatures["kernels"].get(symbol, (symbol, None))
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(declared)]
        if parameters is None or sizes != [kind["size"] for _, kind in parameters]:
            raise CompileError(
                f"{unit.source}: the debug information of {name} does not match its parameters, so "
                "no launch could be checked.\n  Keep them from depending on __CUDACC_DEBUG__."
            )
        kernels[symbol] = {
            "name": _namespaces(symbol) + name,
            "parameters": parameters,
            "waits": any(f == f".entry {symbol}" or f.startswith(".func") for f in waiting),
        }
    constants = {}
    for bits, name, written in _CONSTANT.findall(ptx):
        # PTX does not tell signed from unsigned.
        dtype = signatures["variables"].get(name, {}).get("dtype", "")
        least = -(1 << int(bits) - 1) if dtype.startswith("int") else 0
        constants[name] = (int(written or 0) - least) % (1 << int(bits)) + least
    return {
        "kernels": kernels,
        "instances": dict(zip(unit.instances, result["symbols"], strict=True)),
        "constants": constants,
    }


def _namespaces(symbol: str) -> str:
    """Of a mangled name: "a::b::" for _ZN1a1b1kE."""
    names, rest = [], symbol[3:] if symbol.startswith("_ZN") else ""
    while length := re.match(r"L?(\d+)", rest):
        end = length.end() + int(length[1])
        names.append(rest[length.end() : end])
        rest = rest[end:]
    return "".join(f"{n}::" for n in names[:-1] if not n.startswith(("_GLOBAL__N", "_INTERNAL_")))


def _headers(opened: Iterable[str], spec: BuildSpec, nvrtc: Nvrtc) -> tuple[list[Path], list[str]]:
    """(the files that the op or opbuild owns, the names under which it could hide the others)"""
    own, names = set(), set()
    for path in {path for path in opened if os.path.isabs(path)}:
        of_the_toolkit = names_under(list(map(str, nvrtc.include_dirs)), path)
        names |= of_the_toolkit | names_under([_STAND_INS], path)
        if not of_the_toolkit:
            if not os.path.exists(path):
                raise BuildError(f"The compiler cannot report the header {path!r}. Rename it.")
            own.add(Path(path))
    files = [file for file in (*own, *spec.sources) if not file.is_relative_to(key.BINDING_DIR)]
    names |= other_spellings(files, list(key.search_roots(spec).values()))
    return sorted(own - set(spec.sources)), sorted(names)
