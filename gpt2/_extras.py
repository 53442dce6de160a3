"""Libraries that the base install leaves out."""

from importlib.util import find_spec

from gpt2.errors import UserError


def require_library(feature: str, *names: str) -> None:
    """The remedy names the libraries and not our extras, so that it works from any folder."""
    if missing := [name for name in names if not find_spec(name)]:
        raise UserError(
            f"{feature} needs {' and '.join(missing)}: run `pip install {' '.join(missing)}`"
        )
