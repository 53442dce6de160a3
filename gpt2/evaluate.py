"""Score a model: loss and bits per byte on any data, and accuracy on benchmark tasks.

hellaswag is scored by llm.c's rule. All other tasks are those of
lm-evaluation-harness, which `pip install lm_eval` brings. forge stands for
the ten that FORGE reports.

examples:
  python -m gpt2.evaluate --model runs/book --data other-book.txt
  python -m gpt2.evaluate --model runs/pairs --data test.csv --generate --out answers.jsonl
  python -m gpt2.evaluate --model gpt2 --tasks hellaswag piqa --limit 200
  python -m gpt2.evaluate --model gpt2 --task-data piqa=valid.jsonl --json scores.json
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpt2._cli.console import DataDisplay
from gpt2._cli.parser import DATA, TRAINED_MODELS, Parser, take_reading
from gpt2._cli.running import command, harmless
from gpt2._io import files
from gpt2.evaluation import evaluate


def _pair(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not name.strip(",") or not path:
        raise argparse.ArgumentTypeError(f"expected NAME=PATH, not {text}")
    return name, path


def _print_scores(task: str, metrics: dict[str, Any]) -> None:
    for name, value in metrics.items():
        if "_stderr" in name or isinstance(value, dict | list):
            continue
        # The standard error of "acc" is "acc_stderr", and that of "acc,strict" "acc_stderr,strict".
        metric, comma, variant = name.partition(",")
        error = metrics.get(f"{metric}_stderr{comma}{variant}")
        shown = f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
        print(f"{task:32}{name:16}{shown:>12}" + ("" if error is None else f" +- {error:.4f}"))
    if "per_label" in metrics:
        print(f"\n{'label':32}{'precision':>10}{'recall':>10}{'examples':>10}")
        for label, x in metrics["per_label"].items():
            print(
                harmless(f"{label:32}{x['precision']:10.1%}{x['recall']:10.1%}{x['examples']:10,}")
            )
        for x in metrics["confusions"]:
            print(harmless(f"{x['label']} was taken for {x['answer']}: {x['count']:,}"))


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("evaluate", __doc__)
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument(
        "--model", default="gpt2", help=f"the model to score: {TRAINED_MODELS} (default: gpt2)"
    )
    parser.add_argument("--data", **several, metavar="PATH", help=f"measure the loss on {DATA}")
    parser.add_argument(
        "--tasks",
        **several,
        metavar="NAME",
        help="the benchmark tasks to score (default: those that --task-data names)",
    )
    parser.add_argument(
        "--task-data",
        **several,
        type=_pair,
        metavar="NAME=PATH",
        help="read a task's examples from a JSON Lines or Parquet file, and do not download them",
    )
    parser.add_argument(
        "--limit",
        type=int,
        metavar="N",
        help="score only this many examples of each task, and windows or examples of --data",
    )
    parser.add_argument(
        "--seq-len",
        type=int,
        metavar="N",
        help="how many tokens the model sees at once (default: as many as it was trained on)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the scores as JSON")
    parser.add_argument(
        "--generate",
        action="store_true",
        help="also let the model answer the questions of --data, and give the share of its answers "
        "that match exactly",
    )
    parser.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        help="with --generate, the most tokens in an answer (default: a little over twice those "
        "of the right one)",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="with --generate, save every record in a .jsonl or .csv, with the model's answer and "
        "whether that is right or wrong",
    )
    parser.add_model_flags()
    parser.add_reading_flags()
    given = vars(parser.parse_args(argv))
    json_path, reading = given.pop("json"), take_reading(given)
    if json_path:  # a bad path should fail before the scoring, and not after it
        with files.writing(json_path):
            json_path.parent.mkdir(parents=True, exist_ok=True)
    given["task_data"] = dict(given["task_data"])
    results = evaluate(**given, reading=reading, watcher=DataDisplay())
    for task, metrics in results.items():
        _print_scores(task, metrics)
    if json_path:
        finite = {task: files.nulled(metrics) for task, metrics in results.items()}
        files.write_bytes(json_path, files.json_bytes(finite))


if __name__ == "__main__":
    sys.exit(main())
