"""The sweep that the formulas of `--minutes` are fitted to. They are in gpt2/_run/dial_rule.py.

    python -m perf.sweep plays.txt novels.txt:8e6 --work 2e12 1e13 --vary n_embd lr weight_decay
    python -m perf.sweep plays.txt --work 1e13 --try "ema=0.99" "recut=false" --seeds 3

For each text and amount of work, it trains with the rule's settings, and then with each variation.
All get the same work, as `gpt2/_run/duration.py` counts it, so a busy machine changes no result.
Each is scored on held-out text, in nats a byte. `--vary` tries a setting at a lower and a
higher value, and fits a power law to the best ones. A run that the log already has is not repeated.
"""

import argparse
import functools
import itertools
import json
import math
import os
import tempfile
import time
import tomllib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from gpt2._data.tokens.new_tokenizer import make_for_run
from gpt2._data.tokens.opener import Opener
from gpt2._formats.run_folder import RunFolder
from gpt2._model.architecture import ARCHITECTURES, ModelConfig
from gpt2._run import dial_rule as rule
from gpt2._run.duration import work_of_a_step
from gpt2.config import TrainConfig
from gpt2.trainer import train

_MOST_SCORED_CHARACTERS = 200_000
# A varied setting is multiplied and divided by a factor, and then rounded to a multiple of a unit.
_VARIATIONS = {
    "n_embd": (1.4, 32),
    "n_layer": (1.6, 1),
    "new_tokenizer": (2, 128),
    "seq_len": (2, 32),
    "total_batch_size": (2, 256),
}
_USUAL_VARIATION = (2, None)


def split(text_name, folder):
    """Files of a text for training and for validation. "FILE:N" takes N bytes of the file.

    Validation has the last tenth, or of a long text the ends of twenty equal parts.
    """
    path, _, size = text_name.partition(":")
    with Path(path).open("rb") as file:
        text = file.read(int(float(size or -1))).decode(errors="ignore")
    count = 1 if len(text) <= 10 * _MOST_SCORED_CHARACTERS else 20
    parts = [text[len(text) * i // count : len(text) * (i + 1) // count] for i in range(count)]
    scored = min(math.ceil(len(text) / 10), _MOST_SCORED_CHARACTERS) // count
    training, validation = Path(folder, "first.txt"), Path(folder, "last.txt")
    training.write_bytes("".join(part[:-scored] for part in parts).encode())
    validation.write_bytes("".join(part[-scored:] for part in parts).encode())
    return training, validation


@functools.cache
def _tokens_in(training, vocab_size):
    config = TrainConfig(data=training, new_tokenizer=vocab_size, val_every=0)
    sample = training.read_bytes()[:1_000_000]
    with Opener(config) as opener:
        ids = make_for_run(config, 1, opener).tokenizer.encode(sample.decode(errors="ignore"))
    return len(ids) * training.stat().st_size / len(sample)


def settings_for(training, work, given):
    """What the dial would choose, if its estimate of a step's work were exact."""
    text_bytes = training.stat().st_size
    sample = training.read_text(encoding="utf-8")[:: math.ceil(text_bytes / rule.SAMPLE_BYTES)]
    budget = rule.Budget(work, text_bytes, rule.common_characters(sample))
    chosen = rule.sizes(budget, given)
    shape = {x.name: chosen[x.name] for x in fields(ModelConfig) if x.name in chosen}
    shape = ARCHITECTURES[chosen["architecture"]] | shape
    model = ModelConfig(vocab_size=chosen["new_tokenizer"], **shape)
    step_tokens = chosen["total_batch_size"]
    step_work = work_of_a_step(model, TrainConfig(**chosen), chosen["seq_len"], step_tokens)
    steps_per_epoch = _tokens_in(training, chosen["new_tokenizer"]) / step_tokens
    steps = round(min(work / step_work, rule.MOST_EPOCHS * steps_per_epoch))
    steps = chosen.setdefault("steps", steps)
    epochs = steps / steps_per_epoch
    return chosen | rule.rates(budget, chosen, model.n_embd, step_tokens, steps, epochs)


def nats_per_byte(folder):
    return RunFolder(Path(folder)).metrics.validations()[-1]["val_bits_per_byte"] * math.log(2)


def _run(training, validation, settings):
    quiet = {"val_every": 10**9, "val_tokens": 1, "whole_val_tokens": 10**9, "sample_every": 0}
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        train(TrainConfig(data=training, val_data=validation, out=out, **quiet, **settings))
        return {"loss": nats_per_byte(out), "seconds": time.perf_counter() - start}


def _lower_and_higher(name, value):
    factor, unit = _VARIATIONS.get(name, _USUAL_VARIATION)
    if unit is None:
        return [value / factor, value * factor]
    lower, higher = (unit * round(x / unit) for x in (value / factor, value * factor))
    least = 257 if name == "new_tokenizer" else unit
    return [max(min(lower, value - unit), least), max(higher, value + unit)]


def _best_value(losses_by_value):
    """The lowest point of a parabola through the losses, within the values that were tried."""
    logs, losses = np.log(list(losses_by_value)), list(losses_by_value.values())
    between = np.linspace(logs.min(), logs.max(), 101)
    parabola = np.polyfit(logs, losses, min(len(logs) - 1, 2))
    return math.exp(between[np.polyval(parabola, between).argmin()])


def _print_power_law(name, points_N3):
    """Each point is a work, a text's bytes, and the setting's best value there."""
    work, text_bytes, best = np.log(np.array(points_N3) / [1e13, 1e6, 1]).T
    terms = np.column_stack([np.ones_like(work), work, text_bytes])
    (constant, by_work, by_text), _, rank, _ = np.linalg.lstsq(terms, best)
    if rank == 3:
        powers = f"(work / 1e13)^{by_work:.2f} * (bytes / 1e6)^{by_text:.2f}"
        print(f"{name} = {math.exp(constant):.3g} * {powers}")


class _Runs:
    """Starts runs on all cores, unless the log has their results."""

    def __init__(self, log, pool):
        self._log, self._pool, self._started = log, pool, {}
        lines = log.read_text().splitlines() if log.exists() else []
        self._done = {json.dumps(x["run"], sort_keys=True): x for x in map(json.loads, lines)}

    def start(self, text_name, files, settings):
        key = json.dumps({"text": Path(text_name).name} | settings, sort_keys=True)
        if key not in self._done and key not in self._started:
            self._started[key] = self._pool.submit(_run, *files, settings)
        return key

    def result(self, key):
        if key not in self._done:
            self._done[key] = self._started[key].result() | {"run": json.loads(key)}
            with self._log.open("a") as file:
                print(json.dumps(self._done[key]), file=file)
        return self._done[key]


def _settings_in(words):
    return tomllib.loads("\n".join(words.split()))


def _in_short(settings):
    return " ".join(f"{name}={x}" for name, x in settings.items() if name not in rule.FIXED)


def _sweep(args, runs, folder):
    points = []
    for text_name, work in itertools.product(args.texts, args.work):
        files = split(text_name, tempfile.mkdtemp(dir=folder))
        own = settings_for(files[0], work, args.given)
        changes = [{}, *args.tried]
        changes += [{name: x} for name in args.vary for x in _lower_and_higher(name, own[name])]
        keys = []
        for change in changes:
            settings = settings_for(files[0], work, args.given | change)
            seeds = range(1, args.seeds + 1)
            keys.append([runs.start(text_name, files, settings | {"seed": x}) for x in seeds])
        points.append((text_name, work, files[0].stat().st_size, own, changes, keys))

    best_values = {name: [] for name in args.vary}
    for text_name, work, text_bytes, own, changes, keys in points:
        print(f"{text_name}, {work:g} FLOPs: {_in_short(own)}")
        losses = []
        for change, of_seeds in zip(changes, keys, strict=True):
            results = [runs.result(key) for key in of_seeds]
            losses.append(np.mean([each["loss"] for each in results]))
            by_seed = " ".join(f"{each['loss']:.4f}" for each in results)
            shown = f"{losses[-1] / losses[0] - 1:+7.2%}  {by_seed}  {results[0]['seconds']:4.0f} s"
            print(f"  {shown}  {change or 'the rule'}", flush=True)
        for name in args.vary:
            pairs = zip(changes, losses, strict=True)
            tried = {(own | x)[name]: loss for x, loss in pairs if x.keys() <= {name}}
            best_values[name].append((work, text_bytes, _best_value(tried)))
    for name, points_N3 in best_values.items():
        _print_power_law(name, points_N3)


def main(argv=None):
    parser = argparse.ArgumentParser(__doc__, formatter_class=argparse.RawTextHelpFormatter)
    settings = {"type": _settings_in, "metavar": '"NAME=VALUE ..."'}
    parser.add_argument("texts", nargs="+", metavar="FILE[:BYTES]", help="plain text in UTF-8")
    parser.add_argument("--work", nargs="+", type=float, default=[1e13], metavar="FLOPS")
    parser.add_argument("--vary", nargs="+", default=[], metavar="NAME")
    parser.add_argument("--try", nargs="+", default=[], dest="tried", **settings)
    parser.add_argument("--given", default={}, help="settings for every run", **settings)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--log", type=Path, default=Path("sweep.jsonl"))
    args = parser.parse_args(argv)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the workers, of which each core has one
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(mp_context=get_context("spawn")) as pool,
    ):
        _sweep(args, _Runs(args.log, pool), folder)


if __name__ == "__main__":
    main()
