"""Print what the compiler makes of each kernel, for any target, with no GPU.

examples:
  python -m kernels_triton.report
  python -m kernels_triton.report --target gfx90a --heads 24 --head-size 86 --kernel attention
"""

import argparse
from collections.abc import Sequence

from kernels_triton._tuning import stand_in, workloads
from kernels_triton._tuning.resources import compile_all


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
