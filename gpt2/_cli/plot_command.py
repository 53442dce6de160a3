"""Draw the loss, validation loss and throughput of one or several runs.

examples:
  python -m gpt2.plot runs/book
  python -m gpt2.plot runs/small runs/large --out compared.svg
"""

from collections.abc import Sequence
from pathlib import Path

from gpt2._cli.parser import Parser
from gpt2.plotting import plot


def run(argv: Sequence[str]) -> int:
    parser = Parser("plot", __doc__, "RUN... [--out FILE]")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a metrics.jsonl")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="the .png, .svg or .pdf to write (default: plot.png, in the run's folder if there is "
        "only one run)",
    )
    args = parser.parse_args(argv)
    first = Path(args.runs[0]).expanduser()
    out = args.out or (first if len(args.runs) == 1 and first.is_dir() else Path()) / "plot.png"
    plot(args.runs, out)
    print(f"Wrote {out}")
    return 0
