"""Train with the flags of llm.c's train_gpt2.cu or train_gpt2.py, and with their defaults.

It prints the equivalent `python -m gpt2.train` command, runs it, and also
writes main.log in llm.c's format. A flag with no meaning here is named.
--dry-run, the one flag of our own, prints the command and its plan only.

examples:
  python -m gpt2.llmc -i 'fineweb_train_*.bin' -j 'fineweb_val_*.bin' -o log124M -e d12 \\
      -b 64 -t 1024 -d 524288 -r 0 -c 0.1 -l 0.0006 -q 0.0 -u 700 -n 5000 -v 250 -s 20000 -y 1
  python -m gpt2.llmc --input_bin tiny_shakespeare_val.bin --model gpt2 --num_iterations 10
"""

import sys
from collections.abc import Sequence

from gpt2._cli.foreground import run_training
from gpt2._cli.llmc_flags import CUDA_FLAGS, PYTHON_FLAGS, translate
from gpt2._cli.parser import VERSION, as_typed, parse_training
from gpt2._cli.running import command
from gpt2._ranks.launch import detect
from gpt2._run.checkpoints.output import TakenError
from gpt2._run.watching.monitors import LlmcLog
from gpt2._settings import as_flags, as_typed_flags
from gpt2.errors import UserError


@command
def main(argv: Sequence[str]) -> int:
    if "--help" in argv or argv == ["-h"]:  # with a value, -h is llm.c's HellaSwag
        print(as_typed(f"usage: python -m gpt2.llmc [FLAG VALUE]... [--dry-run]\n\n{__doc__}"))
        for program, known in (("train_gpt2.cu", CUDA_FLAGS), ("train_gpt2.py", PYTHON_FLAGS)):
            print(f"{program}'s flags and defaults:")
            print(*(f"  {name} {flag.default}" for name, flag in known.items()), sep="\n")
        return 0
    if "--version" in argv:
        print(VERSION)
        return 0
    launch = detect()
    settings, is_cuda = translate([word for word in argv if word != "--dry-run"], launch.size)
    if not launch.rank:
        print(as_typed("python -m gpt2.train"), as_typed_flags(settings), flush=True)
    config, _ = parse_training(as_flags(settings))
    try:
        return run_training(config, "--dry-run" in argv, LlmcLog(cuda=is_cuda))
    except TakenError as error:  # its own remedies are flags that this command lacks
        remedy = "choose another --output_dir"
        if is_cuda:
            remedy = "pass -y 1 to continue it, or choose another -o"
        raise UserError(f"{config.out} already holds a run: {remedy}") from error


if __name__ == "__main__":
    sys.exit(main())
