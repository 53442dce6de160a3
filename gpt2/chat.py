"""Talk with a model. Each line that you type is a message.

A line that ends in a backslash goes on in the next. /new starts a new
conversation. Ctrl-C cuts an answer short, and /quit leaves.

examples:
  python -m gpt2.chat --model HuggingFaceTB/SmolLM2-135M-Instruct
  echo "What is a tide?" | python -m gpt2.chat --model runs/tutor --temperature 0
"""

import contextlib
import importlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence

from gpt2._cli.parser import TRAINED_MODELS, Parser, take_sampling
from gpt2._cli.running import begun, command, show
from gpt2.chatting import Chat
from gpt2.errors import UserError

log = logging.getLogger("gpt2.chat")


def _messages(is_typed: bool) -> Iterator[str]:
    """Yield the messages on standard input, with prompts if `is_typed` at a terminal."""
    if is_typed:
        with contextlib.suppress(ImportError):  # Windows has none
            importlib.import_module("readline")  # with it, `input` lets the user edit the line
    elif isinstance(sys.stdin, io.TextIOWrapper) and "PYTHONIOENCODING" not in os.environ:
        sys.stdin.reconfigure(encoding="utf-8")  # Windows would read a pipe in its code page
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else "> ") if is_typed else "").rstrip("\r")
            line.encode()
        except EOFError:
            break
        except UnicodeError as error:
            raise UserError(f"standard input is not text in {sys.stdin.encoding}") from error
        lines.append(line.removeprefix("\ufeff").removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines = []
    if lines:
        yield "\n".join(lines)


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("chat", __doc__)
    parser.add_argument("--model", required=True, help=f"the model that answers: {TRAINED_MODELS}")
    parser.add_argument("--system", metavar="TEXT", help="instructions that open the conversation")
    parser.add_sampling_flags({"max_tokens": 512}, without=["num_samples", "stop_at_end"])
    parser.add_model_flags()
    given = vars(parser.parse_args(argv))
    sampling = take_sampling(given)
    chat, is_typed = Chat(**given), sys.stdin.isatty()
    config, has_pointed = chat.config(**sampling), False

    for message in _messages(is_typed):
        if message.strip() == "/quit":
            break
        if message.strip() == "/new":
            chat.reset()
        elif message.strip():
            if not (is_typed or has_pointed) and any(x["role"] == "user" for x in chat.messages):
                log.info("Each answer sees the earlier lines. `gpt2 generate` answers each alone.")
                has_pointed = True
            try:
                for piece in begun(chat.stream(message, config)):
                    show(piece)
                show("\n")
            except (UserError, KeyboardInterrupt) as error:
                if not is_typed:
                    raise
                print()
                if isinstance(error, UserError):  # the conversation so far is not lost
                    log.error("error: %s", error)


if __name__ == "__main__":
    sys.exit(main())
