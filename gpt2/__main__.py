"""The `gpt2` command: `gpt2 train` is `python -m gpt2.train`, and so on."""

import sys
from collections.abc import Sequence

from gpt2._cli.running import COMMANDS, run_command

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the first argument names, and return its exit status."""
    words = sys.argv[1:] if argv is None else list(argv)
    if words and words[0] in COMMANDS:
        return run_command(words[0], words[1:])
    return run_command("overview", words)


if __name__ == "__main__":
    sys.exit(main())
