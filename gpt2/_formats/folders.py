"""The one place that decides what a folder holds, for all who read or write one."""

import logging
from pathlib import Path
from typing import Literal

from gpt2._formats import peft
from gpt2._formats.checkpoint import MANIFEST
from gpt2._formats.run_folder import RunFolder
from gpt2._io.files import reading

log = logging.getLogger(__name__)

Content = Literal["checkpoint", "adapters", "model", "run"]

# The first of these files that is there decides. Axolotl puts a config.json beside its adapters.
_MARKS: dict[str, Content] = {
    MANIFEST: "checkpoint",
    peft.CONFIG: "adapters",
    "config.json": "model",
}
_WEIGHTS = ("*.safetensors", "*.bin", "*.index.json")


def content_of(folder: Path) -> Content | None:
    """What `--model` means by this folder, or None if it holds none of these."""
    with reading(folder):
        marked = next((kind for name, kind in _MARKS.items() if (folder / name).exists()), None)
        if marked == "model" and not any(path for x in _WEIGHTS for path in folder.glob(x)):
            marked = None  # many a project has a config.json of its own
    return marked or ("run" if RunFolder(folder).holds_run else None)


def warn_of_hidden_run(folder: Path) -> None:
    """For a folder of weights in Hugging Face's formats, into which someone has trained."""
    if newest := RunFolder(folder).newest_checkpoint_path():
        log.warning(
            "%s holds both a model and a run, and it is the model that is used. For the trained "
            "weights, pass --model %s.", folder, newest,
        )  # fmt: skip
