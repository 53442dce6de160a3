"""Float literals in a form that every LLVM reads.

From Triton 3.9 on, the IR has `-inf`, `+nan(0x3F)`, `f0x3D122279`, and decimals that its type only
approximates. The LLVM inside llvmlite reads none of those.
"""

import re

import ml_dtypes
import numpy as np

_DTYPES = {"half": np.float16, "bfloat": ml_dtypes.bfloat16, "float": np.float32, "double": float}
_LITERAL = re.compile(
    r"(?<= )(?:f0x(?P<bits>\w+)|(?P<number>[+-]inf\b|-?\d+\.\d+(?:e[+-]\d+)?)"
    r"|(?P<sign>[+-])(?:qnan\b|nan\((?P<payload>\w+)\)))"
)
_TYPE = re.compile(r"(?<=[ (])(half|bfloat|float|double)\b")


def with_plain_literals(line):
    def as_bits(literal):
        kind = _TYPE.findall(line, 0, literal.start())[-1]  # the type that was named last
        dtype = np.dtype(_DTYPES[kind])
        if literal["bits"]:
            bits = int(literal["bits"], 16)
        else:
            number = np.array(float(literal["number"] or f"{literal['sign']}nan"), dtype)
            bits = int(number.view(f"u{dtype.itemsize}")) | int(literal["payload"] or "0", 16)
        return f"bitcast (i{8 * dtype.itemsize} {bits} to {kind})"

    return _LITERAL.sub(as_bits, line)
