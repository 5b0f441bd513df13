"""One call of NVRTC, as a program: Ctrl-C can kill it, and several never wait for each other.

It imports next to nothing, since its start is a part of every first call. It reads NAME.request
and writes NAME.result, both by marshal. What NVRTC itself prints is the headers that it opened.
"""

import ctypes
import marshal
import os
import sys


def compile_source(request: dict[str, object]) -> dict[str, object]:
    libraries, options, instances = request["libraries"], request["options"], request["instances"]
    assert isinstance(libraries, list) and isinstance(options, list) and isinstance(instances, list)
    *_, nvrtc = map(ctypes.CDLL, libraries)
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), request["text"], request["path"], 0, None, None)
    for instance in instances:
        nvrtc.nvrtcAddNameExpression(program, instance)
    array = (ctypes.c_char_p * len(options))(*options)
    status = nvrtc.nvrtcCompileProgram(program, len(options), array)

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        memory = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, memory)
        return memory.raw

    log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
    if status:
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        return {"failure": nvrtc.nvrtcGetErrorString(status).decode(), "log": log}
    symbols = []
    for instance in instances:
        symbol = ctypes.c_char_p()
        nvrtc.nvrtcGetLoweredName(program, instance, ctypes.byref(symbol))
        symbols.append((symbol.value or b"").decode())
    ptx = fetch("PTX").rstrip(b"\0")
    if request["describe"]:
        sys.path.append(os.path.dirname(__file__))
        return {"log": log, "signatures": __import__("signatures").read_signatures(ptx)}
    return {"log": log, "symbols": symbols, "ptx": ptx, "cubin": fetch("CUBIN")}


if __name__ == "__main__":
    with open(f"{sys.argv[1]}.request", "rb") as given:
        result = compile_source(marshal.load(given))
    with open(f"{sys.argv[1]}.result", "wb") as file:
        marshal.dump(result, file)
    os._exit(0)  # Unloading NVRTC is slow.
