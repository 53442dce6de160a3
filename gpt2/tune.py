"""Find the fastest tiles and fusions for this GPU, and store them for later runs.

Give the model and the micro-batch that you will train with. Every flag of
`python -m gpt2.train` is accepted, and --config too; with neither --model nor
--config it tunes d12. Each tile must match the NumPy reference before it is
timed. Delete the stored file to go back to the defaults.

examples:
  python -m gpt2.tune
  python -m gpt2.tune --config llmc-124m
  python -m gpt2.tune --model d24 --batch-size 16 --only attention
"""

import json
import sys
from collections.abc import Sequence

from gpt2._backend import tile_store
from gpt2._cli.parser import Parser, add_all_of_training, config_from
from gpt2._cli.running import command
from gpt2._data.tokens.opener import Opener
from gpt2._run.plan import plan_run
from gpt2._run.tuning import tune
from gpt2.errors import UserError

_FLAGS_IN_HELP = ["model", "architecture", "n_head", "n_embd", "vocab_size", "context", "seq_len"]
_FLAGS_IN_HELP += ["batch_size", "dtype"]


@command
def main(argv: Sequence[str]) -> int:
    parser = Parser("tune", __doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="NAME",
        help="tune only the kernels whose names start so",
    )  # fmt: skip
    add_all_of_training(parser, shown=_FLAGS_IN_HELP)
    flags = vars(parser.parse_args(argv))
    only = flags.pop("only")
    if not flags["config"]:
        flags.setdefault("model", "d12")
    config = config_from(flags | {"require_gpu": True})
    # One process tunes for a job of many, at the shapes that each of its ranks will have.
    ranks = config.world_size or config.tensor_parallel * config.pipeline_parallel
    with Opener(config) as opener:
        plan = plan_run(config, opener, dry=ranks > 1)
    if plan.shortfall:
        raise UserError(plan.shortfall)

    settings, faults, lines = plan.settings, 0, []
    print(f"Tuning for micro-batches of {settings.batch_size} rows of {settings.seq_len} tokens.")
    print(f"{'kernel':52} {'before':>10} {'after':>10}")
    for outcome in tune(plan, only):
        times = (f"{trial.seconds * 1e6:7.0f} us" for trial in (outcome.present, outcome.winner))
        print(f"{outcome.key:52}", *times, flush=True)
        for trial in (outcome.present, *outcome.trials):
            if trial.problem and trial.problem.startswith("wrong"):
                print(f"  rejected, {trial.problem}: {trial.tile}", file=sys.stderr)
        if outcome.winner.problem is not None:
            faults += 1
        elif outcome.winner.tile != outcome.present.tile:
            lines.append(f'    "{outcome.key}": {json.dumps(outcome.winner.tile)},')
    if lines:
        print("The winners, as lines of the tile table:", *lines, sep="\n")
    else:
        print("No tile is faster than the present ones.")
    print(f"Later runs use {tile_store.path_for(plan.backend.device)}.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
