"""Running a command: its notices go to standard error, and each failure becomes an exit status."""

import contextlib
import errno
import functools
import io
import itertools
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from gpt2._ranks.launch import detect
from gpt2.errors import DeviceError, DivergedError, LostRankError, UserError

_T = TypeVar("_T")


def harmless(text: str) -> str:
    """The text without control characters, which a terminal would obey.

    A young model writes them, and a file's name or content may hold them.
    """
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def show(text: str) -> None:
    """Print a piece of a model's text at once. A file or a pipe gets it unchanged."""
    print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)


def begun(pieces: Iterable[_T]) -> Iterator[_T]:
    """The same pieces, once two have come. By then any kernels have compiled, and have said so."""
    rest = iter(pieces)
    return itertools.chain(list(itertools.islice(rest, 2)), rest)


def _tell(message: str) -> None:
    # sys.stderr is looked up each time, because a progress bar replaces it while it is shown.
    with contextlib.suppress(OSError):
        print(harmless(message), file=sys.stderr)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell(record.getMessage())


def _prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # it was closed, as by `2>&-`
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            # Windows would write to a file or a pipe in a code page that lacks most scripts.
            is_left_to_us = not stream.isatty() and "PYTHONIOENCODING" not in os.environ
            stream.reconfigure(encoding="utf-8" if is_left_to_us else None, errors="replace")


def _drop_output() -> None:
    """After a failure to write, Python's last flush of standard output must not fail again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def command(run: Callable[[Sequence[str]], int | None]) -> Callable[..., int]:
    """Make a command's `main`, which takes arguments or the process's, and gives its status.

    That is 0 unless `run` returns another, or raises.
    """
    return functools.partial(_run_command, run)


def _run_command(
    run: Callable[[Sequence[str]], int | None], argv: Sequence[str] | None = None
) -> int:
    from gpt2._settings import IN_A_COMMAND  # it imports NumPy, which may take a while

    _prepare_streams()
    loggers = [logging.getLogger(name) for name in ("gpt2", "kernels_cpu", "kernels_triton")]
    notices = _Notices()
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(notices)
    before = IN_A_COMMAND.set(True)
    try:
        if detect().rank > 0:  # rank 0 gives the same notices
            logging.getLogger("gpt2").setLevel(logging.ERROR)
        try:
            status = run(sys.argv[1:] if argv is None else list(argv)) or 0
        except SystemExit as done:  # this is how argparse ends --help and --version
            status = int(done.code or 0)
        sys.stdout.flush()
        return status
    except (UserError, DeviceError, DivergedError, LostRankError) as error:
        _tell(f"error: {error}")
        return 2 if isinstance(error, UserError) else 1
    except MemoryError as error:  # training gives a remedy from its plan, as a UserError
        remedy = "close other programs that use it, or ask for a smaller model, batch or length"
        _tell(f"error: {str(error) or 'memory ran out'}: {remedy}")
        return 2
    except KeyboardInterrupt:
        return 130
    except OSError as error:  # the files that we open have messages of their own
        _drop_output()
        closed = errno.EINVAL if sys.platform == "win32" and not error.filename else errno.EPIPE
        if error.errno in (errno.EPIPE, closed):  # as with `| head`
            return 141
        _tell(f"error: {error.filename or 'cannot write the output'}: {error.strerror or error}")
        return 2
    finally:
        IN_A_COMMAND.reset(before)
        for logger in loggers:
            logger.removeHandler(notices)
