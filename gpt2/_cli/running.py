"""Running a command: its notices go to standard error, and each failure becomes an exit status."""

import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from gpt2._parallel.launch import detect
from gpt2.errors import DivergedError, LostRankError, UserError

COMMANDS = {
    "train": "train a model, from random weights or from trained ones",
    "sample": "continue a prompt",
    "prepare": "tokenise text into llm.c's shards",
    "evaluate": "score a model on data and on benchmark tasks",
    "export": "write a model for Hugging Face transformers or for llm.c",
    "plot": "draw the curves of one or several runs",
    "verify": "check this trainer against llm.c",
    "tune": "find the fastest tiles for this GPU",
    "llmc": "train with llm.c's flags",
}


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar replaces sys.stderr while it is shown.
        print(record.getMessage(), file=sys.stderr)


def run_command(name: str, argv: Sequence[str] | None) -> int:
    """Call `run` in `gpt2/_cli/NAME_command.py` with these arguments, or else the process's."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # samples may not fit the console's encoding
    logger, notices = logging.getLogger("gpt2"), _Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(notices)
    try:
        if detect().rank > 0:  # rank 0 gives the same notices
            logger.setLevel(logging.ERROR)
        command = importlib.import_module(f"gpt2._cli.{name}_command")
        return int(command.run(sys.argv[1:] if argv is None else list(argv)))
    except SystemExit as done:  # this is how argparse ends --help and --version
        return int(done.code or 0)
    except (UserError, DivergedError, LostRankError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `| head`; Python's last flush must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        logger.removeHandler(notices)
