"""Talk with a model. Each line that you type is a message.

A line that ends in a backslash goes on in the next. /new starts a new
conversation. Ctrl-C cuts an answer short, and Ctrl-D or /quit leaves.

examples:
  python -m gpt2.chat --model HuggingFaceTB/SmolLM2-135M-Instruct
  echo "What is a tide?" | python -m gpt2.chat --model runs/tutor --temperature 0
"""

import contextlib
import importlib
import logging
import sys
from collections.abc import Iterator, Sequence

from gpt2._cli.parser import TRAINED_MODELS, Parser, add_flag
from gpt2._cli.running import harmless
from gpt2._settings import settings_of
from gpt2.chatting import Chat
from gpt2.config import SampleConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_SETTINGS = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop")


def _messages(is_typed: bool) -> Iterator[str]:
    """Yield the messages on standard input, with prompts if `is_typed` at a terminal."""
    if is_typed:
        with contextlib.suppress(ImportError):  # Windows has none
            importlib.import_module("readline")  # with it, `input` lets the user edit the line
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


def _answer(chat: Chat, message: str, config: SampleConfig) -> None:
    for piece in chat.stream(message, config):
        print(harmless(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print(flush=True)


def run(argv: Sequence[str]) -> int:
    parser = Parser("chat", __doc__)
    parser.add_argument("--model", required=True, help=f"the model that answers: {TRAINED_MODELS}")
    parser.add_argument("--system", metavar="TEXT", help="instructions that open the conversation")
    longer = {"default": 512, "help": "the most tokens in an answer (default: 512)"}
    for name in _SETTINGS:
        add_flag(parser, settings_of(SampleConfig)[name], **longer if name == "max_tokens" else {})
    parser.add_training_flags("tokenizer", "kernels", "require_gpu", "dtype")
    given = vars(parser.parse_args(argv))
    config = SampleConfig(**{name: given.pop(name) for name in _SETTINGS})
    chat, is_typed = Chat(**given), sys.stdin.isatty()

    for message in _messages(is_typed):
        if message.strip() == "/quit":
            break
        if message.strip() == "/new":
            chat.reset()
        elif message.strip():
            try:
                _answer(chat, message, config)
            except (UserError, KeyboardInterrupt) as error:
                if not is_typed:
                    raise
                print()
                if isinstance(error, UserError):  # the conversation so far is not lost
                    log.error("error: %s", error)
    return 0
