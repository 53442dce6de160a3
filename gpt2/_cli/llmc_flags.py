"""The flags of llm.c's train_gpt2.cu and train_gpt2.py, as fields of a TrainConfig."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpt2._data.tokens.opener import Opener
from gpt2._formats import llmc_files
from gpt2._model.presets import PRESETS
from gpt2._tokenizer.tokenizers import open_tokenizer
from gpt2.errors import UserError

_TRAIN, _VAL = (f"dev/data/tinyshakespeare/tiny_shakespeare_{x}.bin" for x in ("train", "val"))
_EXPORTED_GPT2 = "gpt2_124M_bf16.bin"

# Each program's flags, with its own defaults. A default's type is the flag's.
CUDA_FLAGS: dict[str, Any] = {
    "-i": _TRAIN, "-j": _VAL, "-e": _EXPORTED_GPT2, "-o": "", "-y": 0, "-n": 0, "-nk": 0, "-nm": 0,
    "-b": 4, "-t": 1024, "-d": -1, "-x": -1, "-k": "cosine", "-l": 3e-4, "-u": 0, "-q": 1.0,
    "-c": 0.0, "-sl": 0.0, "-sg": 0.0, "-v": 20, "-m": 20, "-s": 20, "-g": 64, "-h": 0, "-a": 0,
    "-f": 1, "-w": 1, "-ge": 0, "-r": 1, "-z": 0, "-lg": -1,
    "-pn": 1, "-pr": 0, "-pg": 8, "-pi": "mpi", "-ps": "", "-pf": "",
}  # fmt: skip
PYTHON_FLAGS: dict[str, Any] = {
    "--input_bin": _VAL, "--input_val_bin": "", "--output_dir": "", "--model": "gpt2",
    "--batch_size": 4, "--sequence_length": 64, "--total_batch_size": 256, "--num_iterations": 10,
    "--learning_rate": 1e-4, "--warmup_iters": 0, "--learning_rate_decay_frac": 1.0,
    "--weight_decay": 0.0, "--grad_clip": 1.0, "--val_loss_every": 0, "--val_max_steps": 20,
    "--sample_every": 0, "--overfit_single_batch": 1, "--tensorcores": 0, "--dtype": "float32",
    "--device": "", "--compile": 0, "--flash": 0, "--zero_stage": 0, "--inference_only": 0,
    "--write_tensors": 1,
}  # fmt: skip

_RENAMED = {
    "-i": "data", "-j": "val_data", "-o": "out", "-n": "checkpoint_every",
    "-nk": "keep_checkpoints", "-nm": "keep_every", "-b": "batch_size", "-t": "seq_len",
    "-k": "lr_schedule", "-l": "lr", "-u": "warmup_steps", "-q": "final_lr_frac",
    "-c": "weight_decay", "-sl": "skip_loss_z", "-sg": "skip_grad_z", "-v": "val_every",
    "-s": "sample_every", "-z": "zero", "--zero_stage": "zero",
    "--input_bin": "data", "--input_val_bin": "val_data", "--output_dir": "out",
    "--model": "model", "--batch_size": "batch_size", "--sequence_length": "seq_len",
    "--total_batch_size": "total_batch_size", "--num_iterations": "steps", "--learning_rate": "lr",
    "--warmup_iters": "warmup_steps", "--learning_rate_decay_frac": "final_lr_frac",
    "--weight_decay": "weight_decay", "--grad_clip": "grad_clip", "--val_loss_every": "val_every",
    "--sample_every": "sample_every", "--dtype": "dtype",
}  # fmt: skip

_HELLASWAG = "dev/data/hellaswag/hellaswag_val.bin"
_NO_EFFECT = {
    "-w": "master weights are always fp32",
    "-ge": "GELU is fused wherever that was measured to be faster",
    "-lg": "GPU statistics are not logged",
    **dict.fromkeys(
        ("-pr", "-pg", "-pi", "-ps", "-pf"), "ranks come from torchrun, srun or mpirun"
    ),
    "--compile": "the kernels are always fused",
    "--flash": "attention never stores its scores",
    "--write_tensors": "`python -m gpt2.export --format llmc` writes llm.c's files",
}

# Layers, width and heads of the sizes that are not our presets.
_GPT2_SIZES = {"d60": (60, 1920, 30), "d72": (72, 2880, 30), "d84": (84, 3456, 36)}
_GPT3_SIZES = {
    "c384": (6, 384, 6), "c768": (12, 768, 12), "c1024": (24, 1024, 16), "c1536": (24, 1536, 16),
    "c2048": (24, 2048, 16), "c2560": (32, 2560, 32), "c4096": (32, 4096, 32),
    "c12288": (96, 12288, 96),
}  # fmt: skip


@dataclass
class Translation:
    cuda: bool  # whether the flags were those of train_gpt2.cu
    settings: dict[str, Any]
    notes: list[str] = field(default_factory=list)


def _parse(argv: Sequence[str]) -> dict[str, Any]:
    words = [
        part for word in argv for part in (word.split("=", 1) if word.startswith("--") else [word])
    ]
    given = {}
    for index in range(0, len(words), 2):
        name, *value = words[index : index + 2]
        if (default := (CUDA_FLAGS | PYTHON_FLAGS).get(name)) is None:
            hint = "" if name.startswith("-") else ". Quote a pattern, or the shell expands it"
            raise UserError(f"{name} is not a flag of train_gpt2.cu or train_gpt2.py{hint}")
        if not value:
            raise UserError(f"{name} needs a value, as every flag of llm.c does")
        try:
            given[name] = type(default)(value[0])
        except ValueError as error:
            kind = "a whole number" if isinstance(default, int) else "a number"
            raise UserError(f"{name} takes {kind}, not {value[0]}") from error
    return given


def translate(argv: Sequence[str], ranks: int = 1) -> Translation:
    """Our settings for llm.c's flags. No flags at all mean train_gpt2.cu's defaults."""
    given = _parse(argv)
    cuda = given.keys() <= CUDA_FLAGS.keys()
    if not cuda and (mixed := [name for name in given if name in CUDA_FLAGS]):
        raise UserError(f"{mixed[0]} is train_gpt2.cu's, and cannot join train_gpt2.py's flags")
    if given.get("-pn", ranks) != ranks:
        raise UserError(f"-pn {given['-pn']} needs that many processes: start them with torchrun")
    flags = (CUDA_FLAGS if cuda else PYTHON_FLAGS) | given | {"-pn": ranks}
    renamed = {_RENAMED[n]: value for n, value in flags.items() if n in _RENAMED and value != ""}
    notes = [f"{name} has no effect: {_NO_EFFECT[name]}." for name in given if name in _NO_EFFECT]
    translation = Translation(cuda, renamed, notes)
    (_from_cuda if cuda else _from_python)(flags, translation)
    return translation


def _from_cuda(flags: Mapping[str, Any], translation: Translation) -> None:
    settings, batch = translation.settings, flags["-b"] * flags["-t"] * flags["-pn"]
    if flags["-r"] not in (0, 1, 2):
        raise UserError(f"-r takes 0, 1 or 2, not {flags['-r']}")
    translation.settings = settings = _model(flags["-e"], translation.notes) | settings
    for name in ("keep_every", "skip_loss_z", "skip_grad_z"):
        if not settings[name]:
            del settings[name]
    if settings.get("dtype") == "float32" and flags["-f"]:
        settings["tf32"] = True
    if flags["-a"]:
        settings |= {"overfit_single_batch": True, "data": flags["-j"]}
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


def _model(name: str, notes: list[str]) -> dict[str, Any]:
    """The settings that -e stands for."""
    if name == _EXPORTED_GPT2 and not Path(name).exists():
        notes.append(f"There is no {name} here, so its weights come from Hugging Face.")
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
    with Opener(open_tokenizer("gpt2"), 2**18) as opener:
        if (count := opener.open([pattern])[0].tokens()) is None:
            raise UserError(f"-1 needs the length of {pattern}, which is no local token file")
    return count


def _epoch(pattern: str, tokens_per_step: int) -> int:
    return max(_tokens(pattern) // max(tokens_per_step, 1), 1)


def _from_python(flags: Mapping[str, Any], translation: Translation) -> None:
    settings, device = translation.settings, flags["--device"]
    if flags["--inference_only"]:
        raise UserError("--inference_only would not train: `python -m gpt2.sample` runs a model")
    if "val_data" not in settings and settings["val_every"]:
        translation.notes.append("--val_loss_every has no effect without --input_val_bin.")
        settings["val_every"] = 0
    settings["val_tokens"] = flags["--val_max_steps"] * settings["batch_size"] * settings["seq_len"]
    settings |= {"sample_tokens": 32, "checkpoint_every": 0}
    switches = {
        "overfit_single_batch": flags["--overfit_single_batch"],
        "tf32": flags["--tensorcores"],
        "require_gpu": device.startswith("cuda"),
    }
    settings |= {name: True for name, on in switches.items() if on}
    if device == "cpu":
        settings["kernels"] = "numpy"
    elif device not in ("", "cuda", "cuda:0"):
        translation.notes.append(
            f"--device {device} has no effect: CUDA_VISIBLE_DEVICES chooses among NVIDIA and AMD "
            "GPUs, and anything else runs on the CPU."
        )
