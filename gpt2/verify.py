"""Check this trainer against llm.c, in fp32. It exits 1 on a mismatch.

With no flags it fine-tunes OpenAI's GPT-2 124M for ten steps, and compares the
losses with llm.c's to 0.001. The first run downloads 550 MB.

With --model and --state it compares the logits, the loss and each gradient
with those in a debug state, which llm.c's train_gpt2.py writes.

examples:
  python -m gpt2.verify
  python -m gpt2.verify --kernels triton --require-gpu
  python -m gpt2.verify --model gpt2_124M.bin --state gpt2_124M_debug_state.bin
"""

import sys
from collections.abc import Sequence

from gpt2._backend.choice import Backend, select_backend
from gpt2._cli.parser import Parser
from gpt2._cli.running import command
from gpt2._run.verifying import SERIES, TOLERANCE, compare_with_state, our_losses


@command
def main(argv: Sequence[str]) -> int:
    parser = Parser("verify", __doc__)
    parser.add_argument("--model", help="the model that --state was computed with")
    parser.add_argument("--state", help="an llm.c debug state to compare logits and gradients with")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=TOLERANCE,
        help="the largest relative error that passes, with --state (default: %(default)s)",
    )
    parser.add_training_flags("kernels", "require_gpu")
    args = parser.parse_args(argv)
    if (args.model is None) != (args.state is None):
        parser.error("--model and --state go together")
    backend = select_backend(args.kernels, dtype="float32", require_gpu=args.require_gpu)
    if args.state is None:
        return _compare_losses(backend)
    return _compare_tensors(args.model, args.state, args.tolerance, backend)


def _compare_tensors(model: str, state: str, tolerance: float, backend: Backend) -> int:
    differences = list(compare_with_state(model, state, backend))
    print("tensor      RMS error  worst error  (relative to the tensor's RMS, and to its largest)")
    for found in differences:
        verdict = "ok" if found.within(tolerance) else "MISMATCH"
        print(f"{found.name:10} {found.rms:10.1e} {found.worst:12.1e}  {verdict}")
    where = f"{backend.name} on {backend.device}"
    if misses := sum(not found.within(tolerance) for found in differences):
        print(f"MISMATCH: {misses} tensors of {where} are more than {tolerance} from the state.")
        return 1
    print(f"OK: all {len(differences)} tensors of {where} are within {tolerance} of the state.")
    return 0


def _compare_losses(backend: Backend) -> int:
    errors = []
    for series in SERIES:
        pairs = zip(our_losses(series, backend), series.losses, strict=True)
        for step, (ours, theirs) in enumerate(pairs, 1):
            if step == 1:
                print(f"{series.name}\nstep      ours     llm.c  difference")
            errors.append(abs(ours - theirs))
            print(f"{step:4} {ours:9.6f} {theirs:9.6f} {ours - theirs:+11.1e}", flush=True)
        print()
    misses = sum(not error <= TOLERANCE for error in errors)  # NaN is a miss too
    where = f"{backend.name} on {backend.device}"
    if misses:
        print(f"MISMATCH: {misses} losses of {where} are more than {TOLERANCE} from llm.c's.")
        return 1
    print(f"OK: all {len(errors)} losses of {where} are within {max(errors):.1e} of llm.c's.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
