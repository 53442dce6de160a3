"""The formulas by which `--minutes` sizes a new model, and chooses how it learns.

They go by the *work* that there is time for, in FLOPs (see `duration.py`), and by the amount of
text. For minutes on a CPU they are fitted by `perf/sweep.py`. For GPUs they are nanochat's
published rules, which we have not run. Between the two, each number moves from one to the other.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

Choices = dict[str, Any]  # fields of a TrainConfig
_Numbers = dict[str, float]

MOST_EPOCHS = 32
SAMPLE_BYTES = 1e6
MOST_FITTED_WORK = 2e14  # five minutes of two cores
_LEAST_NANOCHAT_WORK = 2.5e17  # that of its smallest model, which has 8 layers
_NANOCHAT_VOCABULARY, _NANOCHAT_BATCH = 32_768, 2**19

FIXED: Choices = {
    "optimizer": "muon",
    "beta1": 0.8,
    "beta2": 0.99,
    "final_lr_frac": 0.0,
    "recut": True,  # at 10 to 15 epochs this lowers the loss by 0.5% to 0.9%, much as `ema` does
}
_NEW_BLOCK: Choices = {"architecture": "qwen3", "tied_head": False}


@dataclass(frozen=True)
class Budget:
    work: float
    text_bytes: float
    characters: int = 0  # as `common_characters` counts them

    @property
    def useful_work(self) -> float:
        """A larger model than this work suits would only learn the text by heart."""
        return min(self.work, 3e14 * (self.text_bytes / 1e6) ** 1.7)

    @property
    def nanochats_share(self) -> float:
        """0 where the formulas are fitted, 1 where they are nanochat's."""
        distance = math.log(_LEAST_NANOCHAT_WORK / MOST_FITTED_WORK)
        return min(max(math.log(self.useful_work / MOST_FITTED_WORK) / distance, 0), 1)


def common_characters(sample: str) -> int:
    """How many characters beyond ASCII occur often, in `SAMPLE_BYTES` of a text.

    Each is several bytes, and uses up a place in the vocabulary. Chinese has thousands.
    """
    counts = Counter(sample)
    return sum(count >= 10 for character, count in counts.items() if not character.isascii())


def _fitted_sizes(budget: Budget) -> _Numbers:
    """A short run is best spent on many steps of a shallow model, whose tokens are long.

    A small text is soon read, so there the work goes to a larger model and longer rows.
    """
    work, megabytes = min(budget.useful_work, MOST_FITTED_WORK) / 1e13, budget.text_bytes / 1e6
    smallness = 4 / min(max(megabytes, 1), 4)
    vocabulary = 1440 * min(megabytes, 4) ** 0.4 * min(work, max(megabytes, 1)) ** 0.2
    return {
        "vocabulary": vocabulary + budget.characters,
        "layers": 1.1 * work**0.35 * smallness**0.15,
        "width": 106 * work**0.17 * smallness**0.08,
        "head_size": 32,
        "row_tokens": 77 * work**0.3 * smallness**0.2,
        "step_tokens": 2304 * work**0.35,
    }


def _nanochats_sizes(work: float) -> _Numbers:
    """The deepest model that can see 12 tokens for each parameter, at half of a card's peak."""

    def parameters(layers: int) -> int:
        width = 64 * layers
        return 12 * layers * width**2 + _NANOCHAT_VOCABULARY * width

    layers = 8
    while 6 * parameters(layers + 1) * 12 * parameters(layers + 1) <= work / 2:
        layers += 1
    return {
        "vocabulary": _NANOCHAT_VOCABULARY,
        "layers": layers,
        "width": 64 * layers,
        "head_size": 128,
        "row_tokens": 2048,
        "step_tokens": _NANOCHAT_BATCH * (parameters(layers) / parameters(12)) ** 0.383,
    }


def _fitted_rates(width: int, steps: int, epochs: float) -> _Numbers:
    """The more often the text is repeated, the more the weights must decay.

    At 10 to 15 epochs, the usual weight decay of 0.1 ends at a loss that is 12% to 25% higher.
    Dropout only does harm at these sizes (2% to 4% at a rate of 0.1), so none is chosen.
    """
    return {
        "lr": 0.013 * (width / 128) ** -0.5 * (steps / 500) ** -0.3 * max(epochs, 1) ** -0.25,
        "muon_lr_factor": 2.5,
        "embedding_lr_factor": 6,
        "muon_momentum": 0.9,
        "warmup_steps": 10,
        "whole_decay": 1.5 + 1.6 * epochs**2 / (epochs + 4),  # steps * Muon's rate * weight decay
    }


def _nanochats_rates(width: int, step_tokens: int) -> _Numbers:
    """Its head has 0.008, its embedding 0.3, and its matrices 0.02, or 0.0036 on our scale."""
    return {
        "lr": 0.008 * math.sqrt(768 / width * step_tokens / _NANOCHAT_BATCH),
        "muon_lr_factor": 0.0036 / 0.008,
        "embedding_lr_factor": 0.3 / 0.008,
        "muon_momentum": 0.95,
        "warmup_steps": 40,
        # Its rule for the decay comes to 14 at any size. That falls to zero, and ours is constant.
        "whole_decay": 14 / 2,
    }


def _between(fitted: _Numbers, nanochats: _Numbers, share: float) -> _Numbers:
    return {name: fitted[name] ** (1 - share) * nanochats[name] ** share for name in fitted}


def _multiple_of(unit: int, size: float) -> int:
    return unit * max(round(size / unit), 1)


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def sizes(budget: Budget, given: Choices) -> Choices:
    """The `given` settings, and for those that they leave open: the model, its tokens, its batch.

    Those of a preset that the user has named count as given.
    """
    best = _between(
        _fitted_sizes(budget), _nanochats_sizes(budget.useful_work), budget.nanochats_share
    )
    chosen = FIXED | given
    if given.get("lora_rank"):
        chosen["optimizer"] = given.get("optimizer", "adamw")
    if "tokenizer" not in given:
        vocabulary = given.get("vocab_size") or max(_multiple_of(128, best["vocabulary"]), 384)
        chosen.setdefault("new_tokenizer", max(vocabulary, 257))
    if "model" not in given:
        chosen = _NEW_BLOCK | _shape(best, given) | chosen

    row_tokens: int = given.get("context", _multiple_of(32, best["row_tokens"]))
    seq_len = chosen.setdefault("seq_len", row_tokens)
    if "model" not in given:
        chosen.setdefault("context", seq_len)
    if "micro_batches" not in given:
        rows = best["step_tokens"] / seq_len
        # Three binary digits leave a number that micro-batches and ranks divide evenly.
        unit = 2 ** max(int(math.log2(rows)) - 2, 0)
        if isinstance(given.get("batch_size"), int):
            unit = given["batch_size"]
        chosen.setdefault("total_batch_size", seq_len * _multiple_of(unit, rows))
    return chosen


def _shape(best: _Numbers, given: Choices) -> Choices:
    head_size = given.get("head_size") or 2 ** round(math.log2(best["head_size"]))
    groups = given.get("n_kv_head") or 1
    if "n_head" in given:
        heads = given["n_head"]
        width = given.get("n_embd") or heads * min(_multiple_of(16, best["width"] / heads), 128)
    elif "n_embd" in given:
        width = given["n_embd"]
        counts = [count for count in range(groups, width, groups) if width % (2 * count) == 0]
        heads = min(counts, key=lambda count: abs(width / count - head_size), default=groups)
    else:
        heads = _multiple_of(groups, best["width"] / head_size)
        width = heads * head_size
    layers = _multiple_of(given.get("pipeline_parallel") or 1, best["layers"])
    shape = {"n_layer": layers, "n_embd": width, "n_head": heads}
    if not given.get("tied_head"):
        shape["embedding_std"] = 0.6
    if given.get("mlp", "gelu" if given.get("architecture") == "gpt2" else "swiglu") != "gelu":
        shape["mlp_width"] = _multiple_of(32, width * 8 / 3)
    return shape


def rates(
    budget: Budget, chosen: Choices, width: int, step_tokens: int, steps: int, epochs: float
) -> Choices:
    """How the model learns, once it is known how many steps there is time for."""
    best = _between(
        _fitted_rates(width, steps, epochs),
        _nanochats_rates(width, step_tokens),
        budget.nanochats_share,
    )
    rates: Choices = {
        "lr": _two_digits(best["lr"]),
        "lr_schedule": "linear" if budget.nanochats_share < 0.5 else "trapezoid",
        "warmup_steps": min(round(best["warmup_steps"]), steps // 4),
    }
    if "embedding_std" in chosen:  # an embedding that starts larger needs larger steps
        rates["embedding_lr_factor"] = _two_digits(best["embedding_lr_factor"])
    if chosen["optimizer"] == "muon":
        rates["muon_momentum"] = _two_digits(best["muon_momentum"])
        if "muon_lr" not in chosen:
            rates["muon_lr_factor"] = _two_digits(best["muon_lr_factor"])
    rates |= {name: chosen[name] for name in rates if name in chosen}

    matrix_lr = chosen.get("muon_lr") or rates["lr"] * rates.get("muon_lr_factor", 1)
    if matrix_lr:
        rates["weight_decay"] = _two_digits(best["whole_decay"] / max(steps, 100) / matrix_lr)
    if epochs > 3 and steps > 100 and not chosen.get("local_steps"):
        rates["ema"] = round(1 - 10 / steps, 6)  # over the last tenth of the run
    return {name: value for name, value in rates.items() if name not in chosen}


def bytes_per_token(vocab_size: int) -> float:
    """Roughly, for a BPE that suits the text."""
    return min(0.6 * math.log2(vocab_size / 64), 4.5) if vocab_size > 257 else 1
