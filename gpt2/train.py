"""Train a model, from random weights or from trained ones.
No flag is required. Steps, rates and sizes that you leave out get values that
suit the model, and are printed at the start. --help-all lists every flag.

examples:
  python -m gpt2.train
  python -m gpt2.train --data book.txt --minutes 5
  python -m gpt2.train --model gpt2 --data book.txt --batch-size 4 --seq-len 64 --steps 40
  python -m gpt2.train --out runs/book --resume
  python -m gpt2.train --config llmc-124m --out runs/124m --resume
  python -m gpt2.train --model d12 --dtype bfloat16 --memory-limit 6 --batch-size auto --dry-run
"""

import sys
from collections.abc import Sequence

from gpt2._cli.foreground import run_training
from gpt2._cli.parser import parse_training
from gpt2._cli.running import command


@command
def main(argv: Sequence[str]) -> int:
    return run_training(*parse_training(argv, __doc__))


if __name__ == "__main__":
    sys.exit(main())
