"""One contender's epoch of DPO with LoRA, in a process of its own so that its peak memory is too.

    python -m perf.dpo_worker ours|TRL|TRL-compiled MODEL PAIRS.jsonl BATCH_SIZE

It prints a line of JSON. The seconds are those of scoring the pairs with the starting model and of
the steps, and leave out loading, tokenising and torch.compile's compiling.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from perf.peak_memory import peak_host_bytes

_PAIRS_IN_A_STEP = 8
_seconds: list[float] = []


@contextmanager
def _timing(owner: Any, name: str) -> Iterator[None]:
    function = getattr(owner, name)

    def timed(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments, **options)
        _seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(owner, name, timed):
        yield


def _ours(model: str, data: str, out: str, batch_size: str) -> None:
    from gpt2 import trainer
    from gpt2._run import loop
    from gpt2.config import TrainConfig

    config = TrainConfig(
        model=model,
        data=data,
        lora_rank=8,
        epochs=1,
        val_every=0,
        sample_every=0,
        out=out,
        batch_size=int(batch_size),
    )
    with _timing(loop, "score_references"), _timing(loop, "_training_loop"):
        trainer.train(config)


def _trl(model: str, data: str, out: str, batch_size: str, compiled: bool = False) -> None:
    """At its fastest: nothing is recomputed, and a batch's pairs are neighbours in length."""
    import datasets
    import peft
    import trl

    from perf.measure import is_narrow, on_gpu

    records = list(map(json.loads, Path(data).read_text().splitlines()))
    records.sort(key=lambda x: max(len(str(x["prompt"] + x[k])) for k in ("chosen", "rejected")))
    size = int(batch_size)
    settings = trl.DPOConfig(
        out, num_train_epochs=1, per_device_train_batch_size=size,
        gradient_accumulation_steps=_PAIRS_IN_A_STEP // size, train_sampling_strategy="sequential",
        precompute_ref_log_probs=True, gradient_checkpointing=False, bf16=is_narrow(),
        use_cpu=not on_gpu(), save_strategy="no", report_to=[], torch_compile=compiled,
        model_init_kwargs={"dtype": "bfloat16" if is_narrow() else "float32"},
    )  # fmt: skip
    pairs, lora = datasets.Dataset.from_list(records), peft.LoraConfig(r=8)
    with _timing(trl.DPOTrainer, "_precompute_ref_logps"), _timing(trl.DPOTrainer, "train"):
        trl.DPOTrainer(model, args=settings, train_dataset=pairs, peft_config=lora).train()


def _trl_compiled(model: str, data: str, out: str, batch_size: str) -> None:
    """A first epoch compiles the model for every shape, and only the second one is counted."""
    _trl(model, data, out, batch_size, compiled=True)
    _seconds.clear()
    _trl(model, data, out, batch_size, compiled=True)


def main(contender: str, model: str, data: str, batch_size: str) -> None:
    epoch = {"ours": _ours, "TRL": _trl, "TRL-compiled": _trl_compiled}[contender]
    with tempfile.TemporaryDirectory() as folder:
        epoch(model, data, f"{folder}/run", batch_size)
    torch = sys.modules.get("torch")
    on_gpu = torch is not None and torch.cuda.is_initialized()
    peak = torch.cuda.max_memory_allocated() if on_gpu else peak_host_bytes()
    print(json.dumps({"seconds": sum(_seconds), "peak_bytes": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
