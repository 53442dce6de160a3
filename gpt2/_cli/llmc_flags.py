"""The flags of llm.c's train_gpt2.cu and train_gpt2.py, as fields of a TrainConfig."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpt2._data.tokens.opener import Opener
from gpt2._formats import llmc_files
from gpt2._model.presets import PRESETS
from gpt2._tokenizer.tokenizers import open_tokenizer
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_TRAIN, _VAL = (f"dev/data/tinyshakespeare/tiny_shakespeare_{x}.bin" for x in ("train", "val"))
_EXPORTED_GPT2 = "gpt2_124M_bf16.bin"
_HELLASWAG = "dev/data/hellaswag/hellaswag_val.bin"
_BY_LAUNCHER = "ranks come from torchrun, srun or mpirun"


class Flag(NamedTuple):
    """One of llm.c's flags. `_from_cuda` and `_from_python` handle those with only a default."""

    default: Any  # llm.c's own, whose type is the flag's
    setting: str | None = None  # the field of TrainConfig that takes its value unchanged
    no_effect: str | None = None  # why it means nothing here


CUDA_FLAGS = {
    "-i": Flag(_TRAIN, "data"),
    "-j": Flag(_VAL, "val_data"),
    "-e": Flag(_EXPORTED_GPT2),
    "-o": Flag("", "out"),
    "-y": Flag(0),
    "-n": Flag(0, "checkpoint_every"),
    "-nk": Flag(0, "keep_checkpoints"),
    "-nm": Flag(0, "keep_every"),
    "-b": Flag(4, "batch_size"),
    "-t": Flag(1024, "seq_len"),
    "-d": Flag(-1),
    "-x": Flag(-1),
    "-k": Flag("cosine", "lr_schedule"),
    "-l": Flag(3e-4, "lr"),
    "-u": Flag(0, "warmup_steps"),
    "-q": Flag(1.0, "final_lr_frac"),
    "-c": Flag(0.0, "weight_decay"),
    "-sl": Flag(0.0, "skip_loss_z"),
    "-sg": Flag(0.0, "skip_grad_z"),
    "-v": Flag(20, "val_every"),
    "-m": Flag(20),
    "-s": Flag(20, "sample_every"),
    "-g": Flag(64),
    "-h": Flag(0),
    "-a": Flag(0),
    "-f": Flag(1),
    "-w": Flag(1, no_effect="master weights are always fp32"),
    "-ge": Flag(0, no_effect="GELU is fused wherever that was measured to be faster"),
    "-r": Flag(1),
    "-z": Flag(0, "zero"),
    "-lg": Flag(-1, no_effect="GPU statistics are not logged"),
    "-pn": Flag(1),
    "-pr": Flag(0, no_effect=_BY_LAUNCHER),
    "-pg": Flag(8, no_effect=_BY_LAUNCHER),
    "-pi": Flag("mpi", no_effect=_BY_LAUNCHER),
    "-ps": Flag("", no_effect=_BY_LAUNCHER),
    "-pf": Flag("", no_effect=_BY_LAUNCHER),
}
PYTHON_FLAGS = {
    "--input_bin": Flag(_VAL, "data"),
    "--input_val_bin": Flag("", "val_data"),
    "--output_dir": Flag("", "out"),
    "--model": Flag("gpt2", "model"),
    "--batch_size": Flag(4, "batch_size"),
    "--sequence_length": Flag(64, "seq_len"),
    "--total_batch_size": Flag(256, "total_batch_size"),
    "--num_iterations": Flag(10, "steps"),
    "--learning_rate": Flag(1e-4, "lr"),
    "--warmup_iters": Flag(0, "warmup_steps"),
    "--learning_rate_decay_frac": Flag(1.0, "final_lr_frac"),
    "--weight_decay": Flag(0.0, "weight_decay"),
    "--grad_clip": Flag(1.0, "grad_clip"),
    "--val_loss_every": Flag(0, "val_every"),
    "--val_max_steps": Flag(20),
    "--sample_every": Flag(0, "sample_every"),
    "--overfit_single_batch": Flag(1),
    "--tensorcores": Flag(0),
    "--dtype": Flag("float32", "dtype"),
    "--device": Flag(""),
    "--compile": Flag(0, no_effect="the kernels are always fused"),
    "--flash": Flag(0, no_effect="attention never stores its scores"),
    "--zero_stage": Flag(0, "zero"),
    "--inference_only": Flag(0),
    "--write_tensors": Flag(
        1, no_effect="`python -m gpt2.export --format llmc` writes llm.c's files"
    ),
}
_FLAGS = CUDA_FLAGS | PYTHON_FLAGS

# Layers, width and heads of the sizes that are not our presets.
_GPT2_SIZES = {"d60": (60, 1920, 30), "d72": (72, 2880, 30), "d84": (84, 3456, 36)}
_GPT3_SIZES = {
    "c384": (6, 384, 6),
    "c768": (12, 768, 12),
    "c1024": (24, 1024, 16),
    "c1536": (24, 1536, 16),
    "c2048": (24, 2048, 16),
    "c2560": (32, 2560, 32),
    "c4096": (32, 4096, 32),
    "c12288": (96, 12288, 96),
}


def _parse(argv: Sequence[str]) -> dict[str, Any]:
    words = [
        part for word in argv for part in (word.split("=", 1) if word.startswith("--") else [word])
    ]
    given = {}
    for index in range(0, len(words), 2):
        name, *value = words[index : index + 2]
        if name not in _FLAGS:
            hint = "" if name.startswith("-") else ". Quote a pattern, or the shell expands it"
            raise UserError(f"{name} is not a flag of train_gpt2.cu or train_gpt2.py{hint}")
        if not value:
            raise UserError(f"{name} needs a value, as every flag of llm.c does")
        try:
            given[name] = type(_FLAGS[name].default)(value[0])
        except ValueError as error:
            kind = "a whole number" if isinstance(_FLAGS[name].default, int) else "a number"
            raise UserError(f"{name} takes {kind}, not {value[0]}") from error
    return given


def translate(argv: Sequence[str], ranks: int = 1) -> tuple[dict[str, Any], bool]:
    """Our settings for llm.c's flags, and whether the flags were those of train_gpt2.cu.

    No flags at all mean train_gpt2.cu's defaults.
    """
    given = _parse(argv)
    cuda = given.keys() <= CUDA_FLAGS.keys()
    if not cuda and (mixed := [name for name in given if name in CUDA_FLAGS]):
        raise UserError(f"{mixed[0]} is train_gpt2.cu's, and cannot join train_gpt2.py's flags")
    if given.get("-pn", ranks) != ranks:
        raise UserError(f"-pn {given['-pn']} needs that many processes: start them with torchrun")
    known = CUDA_FLAGS if cuda else PYTHON_FLAGS
    flags = {name: flag.default for name, flag in known.items()} | given | {"-pn": ranks}
    renamed = {x.setting: flags[n] for n, x in known.items() if x.setting and flags[n] != ""}
    for name in given:
        if known[name].no_effect:
            log.warning("%s has no effect: %s.", name, known[name].no_effect)
    return (_from_cuda if cuda else _from_python)(flags, renamed), cuda


def _from_cuda(flags: Mapping[str, Any], renamed: dict[str, Any]) -> dict[str, Any]:
    if flags["-r"] not in (0, 1, 2):
        raise UserError(f"-r takes 0, 1 or 2, not {flags['-r']}")
    settings = _model(flags["-e"]) | renamed
    for name in ("keep_every", "skip_loss_z", "skip_grad_z"):
        if not settings[name]:  # left out, so that a resumed run keeps its own
            del settings[name]
    if settings.get("dtype") == "float32" and flags["-f"]:
        settings["tf32"] = True
    if flags["-a"]:
        settings |= {"overfit_single_batch": True, "data": flags["-j"]}
    batch = flags["-b"] * flags["-t"] * flags["-pn"]
    total = batch if flags["-d"] == -1 else flags["-d"]
    settings |= {
        "total_batch_size": total,
        "steps": _epoch(settings["data"], total) if flags["-x"] == -1 else flags["-x"],
        "val_tokens": _tokens(flags["-j"]) if flags["-m"] == -1 else flags["-m"] * batch,
        "sample_tokens": max(flags["-g"] - 1, 1),  # llm.c counts the token that starts it
        "recompute": "cheap" if flags["-r"] else "none",  # norms' outputs are never kept
    }
    if flags["-h"]:
        settings["hellaswag"] = True
        settings |= {"hellaswag_data": _HELLASWAG} if Path(_HELLASWAG).exists() else {}
    if flags["-y"]:
        settings["resume"] = True
    return settings


def _model(name: str) -> dict[str, Any]:
    """The settings that -e stands for."""
    if name == _EXPORTED_GPT2 and not Path(name).exists():
        log.warning("There is no %s here, so its weights come from Hugging Face.", name)
        return {"model": "gpt2"}
    if name.lower().endswith(".bin"):  # an fp32 file is for llm.c's fp32 build
        in_fp32 = llmc_files.open_model(Path(name).expanduser()).dtype == "float32"
        return {"model": name} | ({"dtype": "float32"} if in_fp32 else {})
    depth = name.removeprefix("gpt2:")
    if re.fullmatch(r"d\d+", depth) and depth in PRESETS:
        return {"model": depth}
    gpt3 = name.startswith("gpt3:")
    if (sizes := (_GPT3_SIZES if gpt3 else _GPT2_SIZES).get(depth.removeprefix("gpt3:"))) is None:
        raise UserError(f"-e {name} is not a .bin file, or a size such as d12 or gpt3:c768")
    resized = dict(zip(("n_layer", "n_embd", "n_head"), sizes, strict=True))
    return {"model": "d12", **resized} | ({"context": 2048} if gpt3 else {})


def _tokens(pattern: str) -> int:
    """How many tokens the local token files of a pattern hold."""
    with Opener() as opener:
        if (count := opener.open([pattern], open_tokenizer("gpt2"))[0].tokens()) is None:
            raise UserError(f"-1 needs the length of {pattern}, which is no local token file")
    return count


def _epoch(pattern: str, tokens_per_step: int) -> int:
    """The number of steps in one epoch, which is what `-x -1` means."""
    return max(_tokens(pattern) // max(tokens_per_step, 1), 1)


def _from_python(flags: Mapping[str, Any], renamed: dict[str, Any]) -> dict[str, Any]:
    settings = renamed | {"sample_tokens": 32, "checkpoint_every": 0}
    device = flags["--device"]
    if flags["--inference_only"]:
        raise UserError("--inference_only would not train: `python -m gpt2.sample` runs a model")
    if "val_data" not in settings and settings["val_every"]:
        log.warning("--val_loss_every has no effect without --input_val_bin.")
        settings["val_every"] = 0
    settings["val_tokens"] = flags["--val_max_steps"] * settings["batch_size"] * settings["seq_len"]
    switches = {
        "overfit_single_batch": flags["--overfit_single_batch"],
        "tf32": flags["--tensorcores"],
        "require_gpu": device.startswith("cuda"),
    }
    settings |= {name: True for name, on in switches.items() if on}
    if device == "cpu":
        settings["kernels"] = "cpu"
    elif device not in ("", "cuda", "cuda:0"):
        log.warning(
            "--device %s has no effect: CUDA_VISIBLE_DEVICES chooses among NVIDIA and AMD GPUs, "
            "and anything else runs on the CPU.",
            device,
        )
    return settings
