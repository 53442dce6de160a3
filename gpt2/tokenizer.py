"""Make a tokenizer from your own text, for `--tokenizer` and for transformers.

examples:
  python -m gpt2.tokenizer books/ --vocab-size 4096 --out words
  python -m gpt2.tokenizer input.txt --characters --out chars
  python -m gpt2.train --data books/ --tokenizer words
"""

import sys
from collections.abc import Sequence

from gpt2._cli.console import DataDisplay
from gpt2._cli.parser import DATA, TEXT_FLAGS, Parser, take_reading
from gpt2._cli.running import command
from gpt2.tokenizing import make_tokenizer


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("tokenizer", __doc__, "INPUT... --vocab-size N --out DIR [options]")
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help=f"the text to learn from: {DATA}"
    )
    parser.add_argument("--out", required=True, help="a new folder for the tokenizer's files")
    parser.add_argument(
        "--vocab-size",
        type=int,
        metavar="N",
        help="learn a byte-level BPE, like GPT-2's, with this many tokens",
    )
    parser.add_argument(
        "--characters",
        action="store_true",
        help="give each character of the text a token, numbered as in nanoGPT's character models",
    )
    parser.add_reading_flags(*TEXT_FLAGS)
    given = vars(parser.parse_args(argv))
    reading = take_reading(given)
    size = make_tokenizer(**given, reading=reading, watcher=DataDisplay())
    print(f"Wrote a tokenizer of {size:,} tokens to {given['out']}")


if __name__ == "__main__":
    sys.exit(main())
