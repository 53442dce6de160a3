"""The `gpt2` command: `gpt2 train` is `python -m gpt2.train`, and so on."""

import difflib
import importlib
import sys
from collections.abc import Sequence

from gpt2 import __version__
from gpt2._cli.running import command
from gpt2.errors import UserError

COMMANDS = {
    "train": "train a model, from random weights or from trained ones",
    "sample": "continue a prompt",
    "chat": "talk with a model",
    "generate": "answer every record of a file",
    "prepare": "tokenise text into llm.c's shards",
    "tokenizer": "make a tokenizer from your own text",
    "evaluate": "score a model on data and on benchmark tasks",
    "export": "write a model for Hugging Face transformers, llama.cpp or llm.c",
    "plot": "draw the curves of one or several runs",
    "compare": "list runs by their results, and the settings in which they differ",
    "verify": "check this trainer against llm.c",
    "tune": "find the fastest tiles for this GPU",
    "llmc": "train with llm.c's flags",
}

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


@command
def _overview(argv: Sequence[str]) -> None:
    first = argv[0] if argv else "--help"
    if first == "--version":
        print(f"gpt2 {__version__}")
    elif first in ("--help", "-h", "help"):
        print(_HELP.format("\n".join(f"  {name:11}{text}" for name, text in COMMANDS.items())))
    else:
        offered = difflib.get_close_matches(first, COMMANDS, 1) or COMMANDS
        raise UserError(f"{first} is not a command: try {', '.join(offered)} (see `gpt2 --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the first argument names, and return its exit status."""
    words = sys.argv[1:] if argv is None else list(argv)
    try:
        if words and words[0] in COMMANDS:
            return int(importlib.import_module(f"gpt2.{words[0]}").main(words[1:]))
        return _overview(words)
    except KeyboardInterrupt:  # during the imports
        return 130


if __name__ == "__main__":
    sys.exit(main())
