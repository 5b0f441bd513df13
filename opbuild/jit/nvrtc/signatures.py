"""The kernels' parameters as the compiler sees them, from the DWARF in PTX that -G wrote.

A symbol tells nothing of an `extern "C"` kernel, nor of any struct's fields. The worker loads this
file on its own, so it imports nothing: pyelftools would take longer to import than a small kernel
takes to compile. `opbuild.cuda.parameters` describes the result.
"""

Type = dict[str, object]

# DW_TAG_*
_ARRAY, _CLASS, _ENUM, _PARAMETER, _MEMBER, _POINTER, _REFERENCE = 1, 2, 4, 5, 13, 15, 16
_STRUCT, _TYPEDEF, _UNION, _BASE, _CONST = 19, 22, 23, 36, 38
_FUNCTION, _VARIABLE, _VOLATILE, _RESTRICT = 46, 52, 53, 55
# DW_AT_*
_NAME, _SIZE, _BITS, _UPPER_BOUND, _COUNT, _OFFSET = 3, 11, 13, 47, 55, 56
_ENCODING, _TYPE, _SYMBOL = 62, 73, 0x2007
# DW_FORM_*, with the bytes of the value or of a block's length
_FIXED = {1: 8, 5: 2, 6: 4, 7: 8, 11: 1, 12: 1, 16: 4, 17: 1, 18: 2, 19: 4, 20: 8, 23: 4, 25: 0}
_BLOCKS = {3: 2, 4: 4, 10: 1}
_STRING, _LEB128 = 8, (13, 15, 21)
# DW_ATE_*
_NUMBERS = {2: "bool", 4: "float", 5: "int", 6: "int", 7: "uint", 8: "uint", 16: "uint"}
_WRAPPED = {
    "__half": "float16",
    "__nv_bfloat16": "bfloat16",
    "__nv_fp8_e4m3": "float8_e4m3fn",
    "__nv_fp8_e5m2": "float8_e5m2",
}


class _Entry:
    def __init__(self, tag: int) -> None:
        self.tag = tag
        self.numbers: dict[int, int] = {}
        self.texts: dict[int, str] = {}
        self.children: list[_Entry] = []


def read_signatures(ptx: bytes) -> dict[str, object]:
    """By symbol: "kernels" has (name, parameters), and "variables" has types."""
    symbols = {part.partition(b"(")[0].strip().decode() for part in ptx.split(b".entry ")[1:]}
    entries = _entries(_section(ptx, b"abbrev"), _section(ptx, b"info"))
    kernels = {
        entry.texts[_SYMBOL]: (
            entry.texts.get(_NAME, ""),
            [
                (child.texts.get(_NAME, ""), _type(entries, child))
                for child in entry.children
                if child.tag == _PARAMETER
            ],
        )
        for entry in entries.values()
        if entry.tag == _FUNCTION and entry.texts.get(_SYMBOL) in symbols
    }
    named = (e for e in entries.values() if e.tag == _VARIABLE and _SYMBOL in e.texts)
    return {"kernels": kernels, "variables": {e.texts[_SYMBOL]: _type(entries, e) for e in named}}


def _section(ptx: bytes, name: bytes) -> bytes:
    """Assemble a section. Labels are addresses of code, which do not matter here."""
    text = ptx.partition(b".section\t.debug_" + name)[2].partition(b"}")[0]
    data = bytearray()
    for line in text.splitlines():
        width, _, values = line.partition(b" ")
        if width == b".b8":
            data.extend(map(int, values.split(b",")))
        elif width.startswith(b".b"):
            for value in values.split(b","):
                data += int(value if value.isdigit() else 0).to_bytes(int(width[2:]) // 8, "little")
    return bytes(data)


def _leb128(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 128:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1


def _abbreviations(data: bytes) -> dict[int, tuple[int, int, list[tuple[int, int]]]]:
    numbers, at = [], 0
    while at < len(data):
        number, at = _leb128(data, at)
        numbers.append(number)
    table, rest = {}, iter(numbers)
    while code := next(rest, 0):
        table[code] = next(rest), next(rest), list(iter(lambda: (next(rest), next(rest)), (0, 0)))
    return table


def _entries(abbreviations: bytes, data: bytes) -> dict[int, _Entry]:
    """The entries of the one compile unit, by offset."""
    table = _abbreviations(abbreviations)
    entries, parents, at = {}, [_Entry(0)], 11
    while at < len(data):
        start = at
        code, at = _leb128(data, at)
        if not code:
            parents.pop()
            continue
        tag, has_children, attributes = table[code]
        entry = entries[start] = _Entry(tag)
        parents[-1].children.append(entry)
        for attribute, form in attributes:
            if form == _STRING:
                end = data.index(0, at)
                entry.texts[attribute], at = data[at:end].decode(errors="replace"), end + 1
            elif form in _LEB128:
                entry.numbers[attribute], at = _leb128(data, at)
            elif form in _BLOCKS:
                first = at + _BLOCKS[form]
                at = first + int.from_bytes(data[at:first], "little")
                if attribute == _OFFSET:  # DW_OP_plus_uconst
                    entry.numbers[attribute] = _leb128(data, first + 1)[0]
            else:
                entry.numbers[attribute] = int.from_bytes(data[at : at + _FIXED[form]], "little")
                at += _FIXED[form]
        if has_children:
            parents.append(entry)
    return entries


def _type(entries: dict[int, _Entry], of: _Entry, pointers: int = 0) -> Type:
    """The type that an entry has. `pointers` were followed to it: a struct may point to itself."""
    entry = entries.get(of.numbers.get(_TYPE, -1), _Entry(0))
    name, size = entry.texts.get(_NAME, ""), entry.numbers.get(_SIZE, 0)
    if entry.tag in (_TYPEDEF, _VOLATILE, _RESTRICT):
        return _type(entries, entry, pointers)
    if entry.tag == _CONST:
        return _type(entries, entry, pointers) | {"const": True}
    if entry.tag in (_POINTER, _REFERENCE):
        to = _opaque("void", 0) if pointers else _type(entries, entry, 1)
        return {"kind": "pointer", "name": f"{to['name']}*", "size": 8, "to": to}
    if entry.tag == _ARRAY:
        item = _type(entries, entry, pointers)
        for bound in reversed(entry.children):
            count = bound.numbers.get(_COUNT, bound.numbers.get(_UPPER_BOUND, -1) + 1)
            assert isinstance(item["size"], int)
            whole = {"name": f"{item['name']}[{count}]", "size": count * item["size"]}
            item = {"kind": "array", **whole, "count": count, "of": item}
        return item
    if name in _WRAPPED:
        return _number(name, size, _WRAPPED[name])
    if entry.tag == _ENUM:
        return _number("enum", size, f"int{8 * size}" if size > 1 else "uint8")
    if entry.tag == _BASE and 0 < size <= 8 and (kind := _NUMBERS.get(entry.numbers[_ENCODING])):
        return _number(name, size, kind if kind == "bool" else f"{kind}{8 * size}")
    if name == "CUtensorMap_st":
        return {"kind": "tensor map", "name": "CUtensorMap", "size": size}
    members = [child for child in entry.children if _OFFSET in child.numbers]
    if entry.tag not in (_STRUCT, _CLASS) or any(_BITS in member.numbers for member in members):
        return _opaque(name or ("union" if entry.tag == _UNION else "void"), size)
    fields = []
    for member in members:
        label, offset = member.texts.get(_NAME, ""), member.numbers[_OFFSET]
        field = _type(entries, member, pointers)
        inherited = field.get("fields")
        if (not label or label.startswith("__b_")) and isinstance(inherited, list):  # A base class.
            fields += [[inner, offset + at, kind] for inner, at, kind in inherited]
        else:
            fields.append([label, offset, field])
    return {"kind": "struct", "name": name or "struct", "size": size, "fields": fields}


def _number(name: str, size: int, dtype: str) -> Type:
    return {"kind": "number", "name": name, "size": size, "dtype": dtype}


def _opaque(name: str, size: int) -> Type:
    return {"kind": "opaque", "name": name, "size": size}
