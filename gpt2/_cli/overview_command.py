"""What `gpt2` answers when its first argument names no command."""

import difflib
from collections.abc import Sequence

from gpt2._cli.parser import VERSION
from gpt2._cli.running import COMMANDS
from gpt2.errors import UserError

_HELP = """usage: gpt2 COMMAND [options]

Train a language model from your own text, or fine-tune one for llama.cpp or transformers.
It runs on an NVIDIA or AMD GPU, or on any laptop without torch.

commands:
{}

`gpt2 COMMAND --help` lists a command's options, and `gpt2 --version` prints the version.

examples:
  gpt2 train --data book.txt --out runs/book
  gpt2 sample --model runs/book --prompt "Once upon a time"
  gpt2 train --model HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.csv --out runs/pairs
  gpt2 export --model runs/pairs --out pairs.gguf"""


def run(argv: Sequence[str]) -> int:
    first = argv[0] if argv else "--help"
    if first == "--version":
        print(VERSION)
    elif first in ("--help", "-h", "help"):
        print(_HELP.format("\n".join(f"  {name:11}{text}" for name, text in COMMANDS.items())))
    else:
        offered = difflib.get_close_matches(first, COMMANDS, 1) or COMMANDS
        raise UserError(f"{first} is not a command: try {', '.join(offered)} (see `gpt2 --help`)")
    return 0
