"""List runs from best to worst, with the settings in which they differ.

Runs are ranked by their accuracy on held-out data, or else by their bits per
byte. Unlike the loss, which is in nats a token, that compares between tokenizers.

examples:
  python -m gpt2.compare runs/small runs/large
  python -m gpt2.compare runs/*
"""

import sys
from collections.abc import Sequence

from gpt2._cli.parser import Parser
from gpt2._cli.running import command, harmless
from gpt2._settings import as_typed_flags
from gpt2.comparing import compare

_HEADINGS = ("bits per byte", "loss", "accuracy", "on bytes", "at step", "seconds")


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("compare", __doc__, "RUN...")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder")
    summaries = compare(parser.parse_args(argv).runs)
    width = max(len("run"), *(len(each.run) for each in summaries))

    def print_row(name: str, cells: Sequence[str], flags: str) -> None:
        pairs = zip(cells, _HEADINGS, strict=True)
        numbers = "  ".join(cell.rjust(max(len(heading), 9)) for cell, heading in pairs)
        print(harmless(f"{name:{width}}  {numbers}  {flags}".rstrip()))

    print_row("run", _HEADINGS, "settings that differ")
    for each in summaries:
        cells = [
            _shown(each.val_bits_per_byte, ".4f"),
            _shown(each.val_loss, ".4f"),
            _shown(each.accuracy, ".1%"),
            _shown(each.val_bytes, ","),
            _shown(each.step, ","),
            _shown(each.seconds, ",.0f"),
        ]
        print_row(each.run, cells, as_typed_flags(each.settings))


if __name__ == "__main__":
    sys.exit(main())
