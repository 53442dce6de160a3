"""Expanding the names that `--tasks` takes."""

from collections.abc import Sequence

_SUBJECTS = ["college_physics", "college_chemistry", "college_medicine", "college_computer_science"]
FORGE_TASKS = ["sciq", "arc_easy", "arc_challenge", "piqa", "openbookqa"]
FORGE_TASKS += [f"mmlu_{subject}" for subject in (*_SUBJECTS, "sociology")]
OLD_MMLU = "hendrycksTest-"


def task_names(given: Sequence[str]) -> list[str]:
    """The harness's names for these tasks, each once. `forge` stands for FORGE's ten tasks."""
    names = [name for each in given for name in each.split(",") if name]
    names = [task for name in names for task in (FORGE_TASKS if name == "forge" else [name])]
    return list(dict.fromkeys(name.replace(OLD_MMLU, "mmlu_") for name in names))
