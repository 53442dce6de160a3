"""Answer every record of a file. The command is in `_cli/generate_command.py`."""

import sys
from collections.abc import Sequence

from gpt2._cli.running import run_command

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or the process's, and return its exit status."""
    return run_command("generate", argv)


if __name__ == "__main__":
    sys.exit(main())
