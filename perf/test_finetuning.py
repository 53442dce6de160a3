"""Fine-tuning SmolLM2-135M-Instruct on GSM8K, beside transformers, PEFT and TRL.

Both sides learn from the same examples in the same number of steps. The peer gets the best case of
grouping by length: each of its batches is eight neighbours among all examples sorted by length.
"""

import contextlib
import dataclasses
import gzip
import itertools
import json
import math
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from gpt2._data.chat.packing import PackedRows, batch_of
from gpt2._data.tokens.opener import Opener
from gpt2._model.model import Model
from gpt2._run.plan import open_batches, plan_run
from gpt2._run.run import Run, find_start
from gpt2._train.optimizer import UpdateReport, parameter_groups
from gpt2.config import TrainConfig
from perf.measure import (
    KEEP_FREED_MEMORY,
    OURS,
    Result,
    backend,
    is_narrow,
    on_gpu,
    settle,
    torch_device,
)
from tests import machine
from tests.gpt2.builders import step_of

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TARGETS = ["q_proj", "v_proj"]  # PEFT's default


def _our_epoch(plan, examples, steps):
    model = Model(
        plan.architecture, backend(), parameter_groups(plan.settings), additions=plan.additions
    )
    model.parameters.load(plan.starting_weights())
    # So few examples would leave rows half empty. These rows are as full as those of the whole set.
    everything, T = plan.examples.inputs[0].training, plan.settings.seq_len
    fill = sum(x.length for x in everything) / (T * len(PackedRows(everything, T, seed=0)))
    T = math.ceil(sum(x.length for x in examples) / (4 * steps) / fill)
    packed, size = PackedRows(examples, T, seed=0), 4
    assert len(packed) == size * steps
    batches = list(batch_of(packed.rows(0, len(packed))).split(size))
    step = step_of(model, plan.settings, batch_size=size, seq_len=T)

    def epoch():
        for batch in batches:
            step.run(batch, lr=0.0)
            report = UpdateReport.of(model.kernels.download(step.optimizer.status.array))
            yield report.loss * batch.scored_tokens

    return epoch


def _their_epoch(groups, lora_rank):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    if lora_rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, target_modules=_TARGETS))
    trained = [x for x in model.to(torch_device()).train().parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)

    def padded(arrays, value):
        tensors = [torch.tensor(x, dtype=torch.int64, device=torch_device()) for x in arrays]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    def epoch():
        for group in groups:
            labels = padded([np.where(x.is_scored, x.ids, -100) for x in group], -100)
            with torch.autocast(torch_device(), torch.bfloat16, enabled=is_narrow()):
                # Padding comes last, so causal attention needs no mask.
                loss = model(padded([x.ids for x in group], 0), labels=labels, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item() * (labels >= 0).sum().item()

    return epoch


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_scored_tokens_a_second(lora_rank, race, rehearsal):
    if rehearsal:
        pytest.skip("has no toy size")
    config = TrainConfig(
        model=_MODEL, data=machine.real_file("gsm8k/train.jsonl.gz"), lora_rank=lora_rank,
        prompt_field="question", completion_field="answer", sample_every=0, lora_targets=_TARGETS,
    )  # fmt: skip
    with Opener(config) as opener:
        plan = plan_run(config, opener)
    by_length = sorted(plan.examples.inputs[0].training, key=lambda example: example.length)
    groups = [by_length[len(by_length) * quarters // 4 :][:8] for quarters in (1, 3)]
    examples = [example for group in groups for example in group]
    losses, tolerance = [], {"float": 1e-4, "int16": 1e-3, "int8": 2e-2}[backend().products]
    tolerance = 2e-2 if is_narrow() else tolerance

    def timed(epoch):
        def one_round():
            settle()
            start = time.perf_counter()
            losses.append(sum(epoch()))
            assert losses[-1] == pytest.approx(losses[0], rel=tolerance)
            return time.perf_counter() - start

        next(epoch())
        return one_round

    contenders = {
        OURS: timed(_our_epoch(plan, examples, len(groups))),
        "PEFT" if lora_rank else "transformers": timed(_their_epoch(groups, lora_rank)),
    }
    scored = sum(int(example.is_scored.sum()) for example in examples)
    race(Result(f"GSM8K, {'LoRA' if lora_rank else 'in full'}", tokens=scored), contenders, 5)


def test_an_example_whose_system_message_is_shared(race, rehearsal, tmp_path, monkeypatch):
    """The time is that of a step, over the examples in it. SmolLM2 writes a message of its own."""
    if rehearsal:
        pytest.skip("has no toy size")
    subprocess.run([sys.executable, machine.ROOT / "examples/tickets.py"], cwd=tmp_path, check=True)
    settings = dict(model=_MODEL, data=tmp_path / "tickets.csv", lora_rank=8, seq_len=256)
    config = TrainConfig(**settings, batch_size=1, val_every=0, sample_every=0)

    def contender(stack, least_shared):
        monkeypatch.setattr("gpt2._data.chat.batches._LEAST_SHARED", least_shared)
        start = find_start(config, stack)
        plan, batches = open_batches(start.plan, start.opener)
        run, steps = Run(dataclasses.replace(start, plan=plan)), itertools.count(1)
        examples = len(plan.examples.inputs[0].training) / batches.rows_per_epoch()

        def one_round():
            settle()
            begun = time.perf_counter()
            run.step.run(batches.training_batch(next(steps)), lr=0.0)
            run.model.kernels.download(run.optimizer.status.array)
            return (time.perf_counter() - begun) / examples

        one_round()
        return one_round

    with contextlib.ExitStack() as stack:
        contenders = {OURS: contender(stack, 0), "each with its own": contender(stack, 1)}
        race(Result("LoRA on a support ticket"), contenders, 5)


def write_pairs(path, count):
    """Each question of GSM8K gets the next question's answer as its rejected one."""
    with gzip.open(machine.real_file("gsm8k/train.jsonl.gz")) as file:
        records = list(map(json.loads, itertools.islice(file, count + 1)))
    pairs = [
        {
            "prompt": [{"role": "user", "content": own["question"]}],
            "chosen": [{"role": "assistant", "content": own["answer"]}],
            "rejected": [{"role": "assistant", "content": other["answer"]}],
        }
        for own, other in itertools.pairwise(records)
    ]
    path.write_text("\n".join(map(json.dumps, pairs)))
    return path


def test_dpo_pairs_a_second(race, rehearsal, tmp_path):
    if rehearsal:
        pytest.skip("has no toy size")
    pytest.importorskip("trl")
    data = write_pairs(tmp_path / "pairs.jsonl", count := 1024 if on_gpu() else 24)
    result = Result(f"DPO with LoRA, {count} pairs")

    def epoch_of(name, worker, *options):
        def one_round():
            command = [sys.executable, "-m", "perf.dpo_worker", worker, _MODEL, data, *options]
            printed = subprocess.check_output(command, env=os.environ | KEEP_FREED_MEMORY)
            reply = json.loads(printed.splitlines()[-1])
            result.peak_bytes[name] = reply["peak_bytes"]
            return reply["seconds"]

        return one_round

    # With larger steps, the last one would fill up with pairs of a second epoch.
    contenders = {OURS: epoch_of(OURS, OURS, "4" if on_gpu() else "1")}
    sizes = ("8",) if on_gpu() else ("1", "4")
    for size in sizes:
        name = f"TRL, batches of {size}"
        contenders[name] = epoch_of(name, "TRL", size)
    name = f"TRL with torch.compile, batches of {sizes[0]}"
    contenders[name] = epoch_of(name, "TRL-compiled", sizes[0])
    contenders[OURS]()  # this compiles our kernels, which is counted for neither side
    race(result, contenders, 3)
