"""Draw the loss, validation loss and throughput of one or several runs.

examples:
  python -m gpt2.plot runs/book
  python -m gpt2.plot runs/small runs/large --x seconds --smooth 20 --out compared.svg
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from gpt2._cli.parser import Parser
from gpt2._cli.running import command
from gpt2._io.files import expanded
from gpt2.plotting import plot


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("plot", __doc__, "RUN... [options]")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a metrics.jsonl")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="the .png, .svg or .pdf to write (default: plot.png, in the run's folder if there is "
        "only one run)",
    )
    parser.add_argument(
        "--x",
        choices=("step", "tokens", "seconds"),
        default="step",
        help="the horizontal axis; seconds count the steps alone, without validating and saving "
        "(default: step)",
    )
    parser.add_argument(
        "--smooth",
        type=int,
        metavar="N",
        help="draw the training loss and throughput as means of the last N steps; 1 draws them as "
        "they are (default: smooth only a long run)",
    )
    parser.add_argument("--lr", action="store_true", help="also draw the learning rate")
    args = parser.parse_args(argv)
    args.runs = expanded(args.runs)
    first = Path(args.runs[0]).expanduser()
    out = args.out or (first if len(args.runs) == 1 and first.is_dir() else Path()) / "plot.png"
    plot(args.runs, out, x=args.x, smooth=args.smooth, lr=args.lr)
    print(f"Wrote {out}")


if __name__ == "__main__":
    sys.exit(main())
