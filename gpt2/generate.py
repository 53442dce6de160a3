"""Answer every record of a file, each alone, and write them as JSON Lines or a table.

Each line has a record's own fields, the answer as "generated", and a
"finish_reason", which is length if the answer was cut. The answers are greedy,
unless flags or the model's generation config say otherwise. After an
interruption, the same command goes on where it stopped.

examples:
  python -m gpt2.generate --model runs/pairs --data questions.csv --out answers.jsonl
  python -m gpt2.generate --model gpt2 --data openings.txt --max-tokens 40 --out stories.jsonl
"""

import argparse
import sys
from collections.abc import Sequence

from gpt2._cli.console import DataDisplay
from gpt2._cli.parser import TRAINED_MODELS, Parser, take_reading
from gpt2._cli.running import command, harmless
from gpt2._inference.loaded_model import ANSWERS_AT_ONCE
from gpt2.generating import generate


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("generate", __doc__)
    parser.add_argument("--model", required=True, help=f"the model that answers: {TRAINED_MODELS}")
    parser.add_argument(
        "--data",
        required=True,
        metavar="FILE",
        help="the questions or chats, as `train --data` takes them, or a .txt of one a line",
    )
    parser.add_argument(
        "--out", required=True, metavar="FILE", help="the .jsonl, .csv or .tsv to write"
    )
    parser.add_argument("--overwrite", action="store_true", help="start --out anew")
    parser.add_argument(
        "--template",
        action=argparse.BooleanOptionalAction,
        help="ask through the chat template; --no-template continues each question as plain text "
        "(default: on, if the model has a template)",
    )
    parser.add_argument("--system", metavar="TEXT", help="instructions for records that have none")
    parser.add_argument(
        "--batch-size",
        type=int,
        default=ANSWERS_AT_ONCE,
        metavar="N",
        help=f"the most answers to write at once, if they fit (default: {ANSWERS_AT_ONCE})",
    )
    parser.add_sampling_flags({"max_tokens": 512, "temperature": 0}, without=["num_samples"])
    parser.add_model_flags()
    parser.add_reading_flags("prompt_field", "completion_field", "text_field", "encoding")
    given = vars(parser.parse_args(argv))
    reading = take_reading(given)
    count = generate(**given, reading=reading, watcher=DataDisplay())
    print(harmless(f"{given['out']} has all {count:,} answers"))


if __name__ == "__main__":
    sys.exit(main())
