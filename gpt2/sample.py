"""Print a prompt and a model's continuation of it, as it is written.

Several samples are drawn in one batch, and printed with a line of --- between
each two. Past the model's context, it goes on from the later half of it.

examples:
  python -m gpt2.sample --model gpt2 --prompt "Once upon a time"
  python -m gpt2.sample --model runs/book --num-samples 4 --top-p 0.9 --seed 1
  python -m gpt2.sample --model gpt2_124M.bin --temperature 0 --max-tokens 40
  cat start.txt | python -m gpt2.sample --prompt-file - --stop '\\n\\n'
"""

import contextlib
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from gpt2._cli.parser import TRAINED_MODELS, Parser, take_sampling
from gpt2._cli.running import begun, command, show
from gpt2._io.files import reading
from gpt2.errors import UserError
from gpt2.sampling import Sampler

log = logging.getLogger("gpt2.sample")

_MOST_PROMPT_BYTES = 1 << 24


def _read_prompt(name: str) -> str:
    """The prompt in a file or on standard input, without the last line end that editors add."""
    path = Path(name).expanduser()
    with reading(path), contextlib.ExitStack() as stack:
        file = sys.stdin.buffer if name == "-" else stack.enter_context(path.open("rb"))
        raw = file.read(_MOST_PROMPT_BYTES + 1)
    if len(raw) > _MOST_PROMPT_BYTES:
        raise UserError("the prompt is past the limit of 16 MiB")
    try:
        return raw.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeError as error:
        raise UserError(f"the prompt is not in UTF-8 ({error}): save it so") from error


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("sample", __doc__)
    parser.add_argument(
        "--model", default="gpt2", help=f"the model that writes: {TRAINED_MODELS} (default: gpt2)"
    )
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", default="", help="the text to continue (default: none)")
    prompts.add_argument(
        "--prompt-file", metavar="FILE", help="a file with that text in UTF-8; - is standard input"
    )
    parser.add_sampling_flags({})
    parser.add_model_flags()
    given = vars(parser.parse_args(argv))
    prompt, prompt_file, sampling = (
        given.pop("prompt"),
        given.pop("prompt_file"),
        take_sampling(given),
    )
    if prompt_file is not None:
        prompt = _read_prompt(prompt_file)
    elif prompt == "-":
        log.info("The prompt is a dash. `--prompt-file -` reads it from standard input.")
    sampler = Sampler(**given)
    config = sampler.config(**sampling)

    # The first sample is shown as it is written, and the others once all are done.
    pieces = begun(sampler.stream(prompt, config))
    texts = [prompt] * config.num_samples
    show(prompt)
    for row, piece in pieces:
        if row == 0:
            show(piece)
        else:
            texts[row] += piece
    show("".join(f"\n---\n{text}" for text in texts[1:]) + "\n")


if __name__ == "__main__":
    sys.exit(main())
