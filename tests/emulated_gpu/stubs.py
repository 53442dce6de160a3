"""Stubs: small functions in LLVM IR, each of which stands for one of a GPU's instructions.

A value is written as in the IR, with its type first: "i32 %x", or "<2 x float> zeroinitializer".
"""

import re

GLOBAL, SHARED = 1, 3  # LLVM's address spaces
FORMATS = {"f32": 0, "tf32": 1, "f16": 2, "bf16": 3}  # as in runtime/matrices.h

TYPE = r"<\d+ x \w+>|\{[^}]*\}|ptr addrspace\(\d+\)|\w+"
_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}


class UnknownInstructionError(Exception):
    """The emulator never skips what it does not know."""


def split_at_commas(text):
    """The parts between those commas that no brackets enclose."""
    parts, depth = [""], 0
    for piece in re.split(r"([,(){}<>\[\]])", text):
        if piece == "," and depth == 0:
            parts.append("")
        else:
            depth += (piece in ("(", "{", "<", "[")) - (piece in (")", "}", ">", "]"))
            parts[-1] += piece
    return [part.strip() for part in parts if part.strip()]


def type_of(value):
    return re.match(TYPE, value)[0]


def bytes_of(kind):
    if vector := re.fullmatch(r"<(\d+) x (\w+)>", kind):
        return int(vector[1]) * bytes_of(vector[2])
    return 8 if kind.startswith("ptr") else -(-(_FLOAT_BITS.get(kind) or int(kind[1:])) // 8)


def constant(value):
    """The number that a value such as "i32 7" is, or None if only the running kernel knows it."""
    found = re.fullmatch(r"i\d+ (-?\d+)", value)
    return int(found[1]) if found else None


class Stub:
    """The body of one stub, which returns a value of the type `result`."""

    def __init__(self, result):
        self.result, self.lines, self.callees = result, [], set()

    def compute(self, kind, expression):
        name = f"%step{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return f"{kind} {name}"

    def word(self, value):
        """A number, an integer or a pointer, as 64 bits with no sign."""
        if isinstance(value, int):
            return f"i64 {value:d}"
        if type_of(value) == "i64":
            return value
        how = "ptrtoint" if value.startswith("ptr") else "zext"
        return self.compute("i64", f"{how} {value} to i64")

    def joined(self, values):
        """One structure that holds all these values."""
        kind = "{ " + ", ".join(map(type_of, values)) + " }"
        whole = f"{kind} poison"
        for index, value in enumerate(values):
            whole = self.compute(kind, f"insertvalue {whole}, {value}, {index}")
        return whole

    def _argument(self, value):
        if isinstance(value, list):
            whole = self.joined(value)
            place = self.compute("ptr", f"alloca {type_of(whole)}")
            self.lines.append(f"store {whole}, {place}")
            return place
        return (
            value if isinstance(value, str) and type_of(value) in _FLOAT_BITS else self.word(value)
        )

    def call(self, function, *values, result=None):
        """Call the runtime's `gpu_FUNCTION`, and return what it gave, by default the stub's result.

        It gets a pointer for its result, if there is one. Then it gets each float as it is, each
        integer or pointer as 64 bits, and for each list a pointer to its values side by side.
        """
        result, arguments = result or self.result, list(map(self._argument, values))
        if result != "void":
            arguments.insert(0, out := self.compute("ptr", f"alloca {result}"))
        self.callees.add(f"gpu_{function}")
        self.lines.append(f"call void @gpu_{function}({', '.join(arguments)})")
        return "void" if result == "void" else self.compute(result, f"load {result}, {out}")
