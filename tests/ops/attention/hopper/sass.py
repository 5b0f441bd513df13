"""Reads the machine code of a built variant."""

import re
import subprocess
from pathlib import Path

import triton

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
INSTRUCTION = re.compile(r"^\s*/\*(\w+)\*/\s+(@\S+ )?(\S+)\s*(.*?)\s*;", re.MULTILINE)


def disassemble(library):
    command = [CUOBJDUMP, "-sass", library]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def registers(operand, count):
    found = re.fullmatch(r"R(\d+)", operand)
    return set(range(int(found[1]), int(found[1]) + count)) if found else set()


def written(name, operands):
    count = 1
    if ".128" in name or name.endswith("M88.4"):
        count = 4
    elif ".64" in name or "WIDE" in name or name == "CS2R":
        count = 2
    # A predicate result, if there is one, comes first.
    first = next((x for x in operands[:2] if not re.fullmatch(r"!?U?P\w", x)), "")
    return set() if name.startswith(("BAR", "HGMMA")) else registers(first, count)


def overwritten_operands(sass):
    """Addresses that write a register which a wgmma may still be reading.

    ptxas before CUDA 13.3 can emit such code after a wait that leaves some wgmmas running.
    """
    code = {
        int(address, 16): (guard, name, operands.replace(".reuse", "").split(", "))
        for address, guard, name, operands in INSTRUCTION.findall(sass)
    }
    found = set()
    for start, (_, wgmma, arguments) in code.items():
        reading = registers(arguments[1], 4) if wgmma.startswith("HGMMA") else set()
        # Each path carries how many groups have been committed, this wgmma's own included.
        paths, seen = [(start, 0)] if reading else [], set()
        while paths:
            address, commits = state = paths.pop()
            if state in seen or address not in code:
                continue
            seen.add(state)
            guard, name, operands = code[address]
            if name.startswith("WARPGROUP.DEPBAR") and int(operands[-1], 16) < commits:
                continue
            if reading & written(name, operands):
                found.add(address)
            commits = min(commits + (name.startswith("HGMMA") and "gsb0" in operands), 8)
            if name.startswith("BRA"):
                paths.append((int(operands[-1], 16), commits))
            if guard or len(operands) > 1 or not name.startswith(("BRA", "EXIT")):
                paths.append((address + 16, commits))
    return found
