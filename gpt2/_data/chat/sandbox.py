"""Running chat templates, which are small Jinja programs that come with a model.

Jinja's sandbox keeps a template away from files and from Python, but not from looping for ever or
filling the memory. So templates run in a process of their own, which has limits on both. This file
is also that process's script. Each request and each reply is one line of JSON.
"""

import atexit
import contextlib
import datetime
import faulthandler
import functools
import json
import os
import re
import signal
import subprocess
import sys
import threading
from typing import Any, NoReturn

MOST_SECONDS = 5
MOST_CHARACTERS = 2_000_000
_MOST_BYTES = 500 * 10**6  # only Linux enforces this one

_lock = threading.Lock()


class TemplateError(Exception):
    """The template has failed, or has passed a limit of size."""


def render(source: str, variables: dict[str, Any]) -> str:
    """The text that a template writes."""
    request = json.dumps([source, variables], default=str)
    with _lock:
        process, line = _process(os.getpid()), ""
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            with contextlib.suppress(OSError):  # it has died, which the empty reply shows
                print(request, file=process.stdin, flush=True)
                line = process.stdout.readline()
        finally:
            if not line:  # as after Ctrl-C, when its late reply would answer the next request
                _stop(process)
                _process.cache_clear()
    if not line:
        raise TimeoutError(f"it did not end within the limit of {MOST_SECONDS} seconds")
    text, problem = json.loads(line)
    if problem is not None:
        raise TemplateError(problem)
    return str(text)


@functools.cache
def _process(parent: int) -> "subprocess.Popen[str]":
    """The process that serves `parent`. A forked program must not share its parent's pipes."""
    process = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        encoding="ascii",
    )
    atexit.register(_stop, process)
    return process


def _stop(process: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


# The rest runs in the other process.


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(16)
def _compiled(source: str) -> Any:
    """Compile a template with the options and the functions that transformers gives it."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    # transformers' own tag only marks the answers, so it becomes a block that changes nothing.
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
    return environment.from_string(re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source))


def _reply(request: str) -> tuple[str | None, str | None]:
    """The text, or else what went wrong."""
    try:
        source, variables = json.loads(request)
        text = _compiled(source).render(variables, strftime_now=datetime.datetime.now().strftime)
    except MemoryError:
        return None, f"it needs more than the limit of {_MOST_BYTES // 10**6} MB of memory"
    except Exception as error:  # a template may fail in any way
        return None, str(error)[:1000]
    if len(text) > MOST_CHARACTERS:
        return None, f"it writes more than the limit of {MOST_CHARACTERS:,} characters"
    return text, None


def _serve() -> None:
    import jinja2.sandbox  # noqa: F401  (a slow disk must not count against the first template)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C to both processes
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # there is a lower limit already
            resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    for request in sys.stdin:
        # These timers end the process even in the middle of one long call, such as 9 ** 9 ** 9.
        # The first counts only the time in which it runs. Windows has just the clock on the wall.
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        else:
            faulthandler.dump_traceback_later(6 * MOST_SECONDS, exit=True)
        print(json.dumps(_reply(request)), flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _serve()
