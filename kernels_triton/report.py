"""Print what the compiler makes of each kernel, for any target, with no GPU.

examples:
  python -m kernels_triton.report
  python -m kernels_triton.report --target gfx90a --heads 24 --head-size 86 --kernel attention
"""

import argparse
import dataclasses
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton

from kernels_triton._tuning import stand_in, workloads


@dataclass(frozen=True)
class Resources:
    registers: int  # per thread
    spilled_bytes: int  # per thread
    shared_bytes: int
    matrix_instruction: str | None
    load_bits: int  # of the widest load from global memory; the copy engine counts as 128
    uses_tf32: bool
    fuses_multiply_add: bool


def inspect(kernel: Any) -> Resources:
    """Read a CompiledKernel's assembly."""
    return _amd(kernel) if "amdgcn" in kernel.asm else _nvidia(kernel)


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _first(pattern: str, text: str) -> str | None:
    return next(iter(re.findall(pattern, text)), None)


def _nvidia(kernel: Any) -> Resources:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(cubin)]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = kernel.asm["ptx"]
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    widths = [int(lanes or 1) * int(bits) for lanes, bits in loads]
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*?\], (0x\w+|\d+)", ptx)
    widths += [8 * int(size, 0) for size in copies]
    if re.search(r"cp\.async\.bulk\.tensor\.\dd\.shared", ptx):
        widths.append(128)
    return Resources(
        registers=_number(r"REG:(\d+)", usage),
        spilled_bytes=_number(r"STACK:(\d+)", usage),
        shared_bytes=kernel.metadata.shared,
        matrix_instruction=_first(r"\b(tcgen05\.mma|wgmma|mma\.sync)\b", ptx),
        load_bits=max(widths, default=0),
        uses_tf32=".tf32" in ptx,
        fuses_multiply_add=kernel.metadata.enable_fp_fusion,
    )


_AMD_LOAD_BITS = {"dword": 32, "dwordx2": 64, "dwordx3": 96, "dwordx4": 128}
_AMD_LOAD_BITS |= {f"b{bits}": bits for bits in (32, 64, 96, 128)}


def _amd(kernel: Any) -> Resources:
    assembly = kernel.asm["amdgcn"]
    loads = re.findall(r"\b(?:buffer|global)_load_(\w+)", assembly)
    return Resources(
        registers=_number(r"\.vgpr_count:\s+(\d+)", assembly),
        spilled_bytes=_number(r"\.private_segment_fixed_size:\s+(\d+)", assembly),
        shared_bytes=kernel.metadata.shared,
        matrix_instruction=_first(r"\b(v_mfma|v_wmma)_", assembly),
        load_bits=max((_AMD_LOAD_BITS.get(kind, 16) for kind in loads), default=0),
        uses_tf32=bool(re.search(r"v_mfma\w*xf32", assembly)),
        fuses_multiply_add=kernel.metadata.enable_fp_fusion,
    )


def compile_all(
    target: str, shape: workloads.Shape, functions: Sequence[str] = workloads.NAMES
) -> Iterator[tuple[str, Resources]]:
    """The name and resources of each distinct kernel that these functions launch."""
    if target == "sm_75" and shape.dtype == "bfloat16":
        shape = dataclasses.replace(shape, dtype="float16")  # as the trainer does there
    seen = set()
    for function in functions:
        with stand_in.compiling_for(stand_in.TARGETS[target]) as launches:
            workloads.launch(function, workloads.build(function, shape))
        for launch in launches:
            if launch.kernel.hash not in seen:
                seen.add(launch.kernel.hash)
                yield launch.kernel.name.lstrip("_"), inspect(launch.kernel)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m kernels_triton.report",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    targets = list(stand_in.TARGETS)
    parser.add_argument("--target", nargs="+", choices=targets, default=targets)
    parser.add_argument("--kernel", default="", help="only functions whose name contains this")
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--head-size", type=int, default=64)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    args = parser.parse_args(argv)
    functions = [name for name in workloads.NAMES if args.kernel in name]
    if not functions:
        parser.error(f"--kernel {args.kernel} matches none of: {', '.join(workloads.NAMES)}")
    shape = workloads.Shape(heads=args.heads, head_size=args.head_size, dtype=args.dtype)

    line = "{:8} {:27} {:>9} {:>9} {:>9}  {:12} {:>9}".format
    print(line("target", "kernel", "registers", "spilled B", "shared B", "matrix", "load bits"))
    try:
        for target in args.target:
            for name, used in compile_all(target, shape, functions):
                sizes = used.registers, used.spilled_bytes, used.shared_bytes
                print(line(target, name, *sizes, used.matrix_instruction or "-", used.load_bits))
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
