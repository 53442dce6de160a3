"""Record what training asks of the kernels, to show that a change leaves it as it was.

    python perf/record_calls.py before/     # with the old checkout on PYTHONPATH
    python perf/record_calls.py after/
    diff -r before after

It trains GPT-2 and GPT-NeoX with accumulation, with each kind of recomputation, in 16 bits in
Triton's interpreter, and on several layouts of ranks. Each rank of each run writes a file with a
line for every kernel call and every message between ranks, followed by the run's metrics. An array
is written as its type, its shape and a checksum of its values after the call. Equal records mean
that a GPU would do the same work, so that its measured speed still holds.
"""

import functools
import inspect
import json
import os
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

_RUN = (
    "--n-layer 4 --n-head 2 --n-embd 16 --context 16 --seq-len 8 --steps 3 --batch-size 2 "
    "--total-batch-size 96 --val-tokens 32 --val-every 3 --sample-every 3 --sample-tokens 20 "
    "--lr 0.01 --skip-loss-z 5"
)
_MODELS = {
    "gpt2": "",
    "neox": "--rotary-fraction 0.5 --no-tied-head --parallel-residual --gelu erf --optimizer lamb",
    "forge": "--rotary-fraction 1 --no-tied-head",
}
_INTERPRETED = "--kernels triton --n-layer 2 --steps 2 --total-batch-size 32 --sample-tokens 2"

# By the number of ranks: each layout's name and flags.
_LAYOUTS = {
    1: {
        "none": "",
        "cheap": "--recompute cheap",
        "block": "--recompute block",
        "bfloat16": f"{_INTERPRETED} --dtype bfloat16",
        "float16": f"{_INTERPRETED} --dtype float16",
    },
    2: {
        "data": "",
        "zero": "--zero 1",
        "tensor": "--tensor-parallel 2 --recompute block",
        "pipeline": "--pipeline-parallel 2 --recompute cheap",
    },
    3: {"pipeline3": "--pipeline-parallel 3 --recompute block"},
    8: {"all": "--tensor-parallel 2 --pipeline-parallel 2 --zero 1"},
}

_NOT_WORK = ("zeros", "capture", "free_bytes", "snapshot")
_MESSAGES = ("start_sum", "start_gather", "exchange")


def _described(value: Any, with_values: bool) -> str:
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_described(item, with_values) for item in value) + "]"
    if callable(value):  # its repr has an address
        return "a function"
    if not hasattr(value, "shape"):
        return repr(value)
    description = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if not with_values:
        return description
    host = value if isinstance(value, np.ndarray) else value.float().numpy()
    return f"{description}#{zlib.crc32(host.tobytes()):08x}"


def _recording(function: Any, lines: list[str], is_message: bool = False) -> Any:
    """A message's values are left out, since they may still be on their way when it returns."""

    @functools.wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        if is_message:
            ranks = arguments.pop("self").size
            if ranks == 1 or arguments == {"sends": [], "takes": []}:
                return result
            arguments["ranks"] = ranks
        words = [f"{name}={_described(x, not is_message)}" for name, x in arguments.items()]
        lines.append(" ".join([function.__name__, *words]))
        return result

    return recorded


def _record_on_this_rank(out: Path, ranks: int) -> None:
    import kernels_ref
    import kernels_triton
    from gpt2 import train
    from gpt2._ranks.group import Group

    lines: list[str] = []
    for kernels in (kernels_ref, kernels_triton):
        for name in set(kernels.__all__) - set(_NOT_WORK):
            setattr(kernels, name, _recording(getattr(kernels, name), lines))
    for name in _MESSAGES:
        setattr(Group, name, _recording(getattr(Group, name), lines, is_message=True))

    rank = os.environ.get("RANK", "0")
    for model, model_flags in _MODELS.items():
        for layout, layout_flags in _LAYOUTS[ranks].items():
            name = f"{model}-{layout}"
            flags = f"--kernels numpy {_RUN} {model_flags} {layout_flags} --out {name}"
            lines.clear()
            if train.main(flags.split()) != 0:
                sys.exit(f"the run {name} failed")
            for line in Path(name, "metrics.jsonl").read_text().splitlines():
                metrics = {key: x for key, x in json.loads(line).items() if "second" not in key}
                lines.append(json.dumps(metrics))
            (out / f"{name}-rank{rank}.txt").write_text("\n".join(lines) + "\n")


def main(out: Path) -> None:
    out.mkdir(parents=True)
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    for ranks in _LAYOUTS:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
        with tempfile.TemporaryDirectory() as folder:
            command = [*torchrun, str(Path(__file__).absolute()), str(out)]
            subprocess.run(command, check=True, cwd=folder, env=environment)


if __name__ == "__main__":
    if "RANK" in os.environ:
        _record_on_this_rank(Path(sys.argv[1]), int(os.environ["WORLD_SIZE"]))
    else:
        main(Path(sys.argv[1]).absolute())
