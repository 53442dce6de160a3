"""Tokenise text into llm.c's shards: NAME_train_000001.bin and up, and NAME_val_000000.bin.

Training reads text directly, so this is for other trainers and other machines.
An interrupted command goes on where it was.

examples:
  python -m gpt2.prepare book.txt --out data/book
  python -m gpt2.prepare 'crawl/*.jsonl.zst' --text-field content --out data/crawl
  python -m gpt2.prepare tinyshakespeare --out data/tinyshakespeare
"""

import sys
from collections.abc import Sequence

from gpt2._cli.console import DataDisplay
from gpt2._cli.parser import DATA, TEXT_FLAGS, TOKENIZERS, Parser, take_reading
from gpt2._cli.running import command, harmless
from gpt2._data.tokens.holding_out import VAL_FRACTION
from gpt2._data.tokens.token_store import SHARD_TOKENS
from gpt2.preparing import prepare


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("prepare", __doc__, "INPUT... --out DIR [options]")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=f"the text to tokenise: {DATA}")
    parser.add_argument("--out", required=True, help="the folder to write the shards to")
    parser.add_argument(
        "--name", help="how the shards' file names begin (default: the first input's name)"
    )
    parser.add_argument(
        "--tokenizer", default="gpt2", help=f"the tokenizer: {TOKENIZERS} (default: gpt2)"
    )
    parser.add_argument(
        "--val-fraction",
        type=float,
        default=VAL_FRACTION,
        metavar="X",
        help="the share of the tokens to hold out for validation, up to one shard "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--shard-tokens",
        type=int,
        default=SHARD_TOKENS,
        metavar="N",
        help="how many tokens each shard holds (default: %(default)s)",
    )
    parser.add_reading_flags(*TEXT_FLAGS, "token_dtype", "split", "cache_limit", "workers")
    given = vars(parser.parse_args(argv))
    reading = take_reading(given)
    prepared = prepare(**given, reading=reading, watcher=DataDisplay())
    for path, count in (prepared.validation | prepared.training).items():
        print(harmless(f"{path}: {count:,} tokens"))


if __name__ == "__main__":
    sys.exit(main())
