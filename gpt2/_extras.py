"""Libraries that the base install leaves out."""

from importlib.util import find_spec

from gpt2.errors import UserError


def require_library(feature: str, *names: str) -> None:
    """Refuse a feature whose libraries are missing, with a pip command that works anywhere."""
    if missing := [name for name in names if not find_spec(name)]:
        raise UserError(
            f"{feature} needs {' and '.join(missing)}: run `pip install {' '.join(missing)}`"
        )
