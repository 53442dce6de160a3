"""Runs a command on an emulated card. Its times say nothing of a real one.

python -m tests.emulated_gpu gfx90a gpt2.train --kernels triton --steps 20
torchrun --standalone --nproc-per-node 2 -m tests.emulated_gpu gfx90a gpt2.train --zero 1
"""

import argparse
import os
import runpy
import sys

from tests.emulated_gpu import TARGETS

parser = argparse.ArgumentParser(
    "python -m tests.emulated_gpu",
    description=__doc__,
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
parser.add_argument("target", choices=TARGETS)
parser.add_argument("module", help="the command, such as gpt2.train")
parser.add_argument("flags", nargs=argparse.REMAINDER, help="the command's own flags")

if __name__ == "__main__":
    args = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "0"  # Triton reads it once, on import
    from tests.emulated_gpu.card import emulated_card

    sys.argv = [args.module, *args.flags]
    with emulated_card(args.target):
        runpy.run_module(args.module, run_name="__main__", alter_sys=True)
