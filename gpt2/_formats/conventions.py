"""How a model's texts start and end, and how its makers would have them drawn.

Three files have a say: the tokenizer's config, the chat template and generation_config.json.
Training's samples, `sample`, `chat`, `generate` and every export take all of it from this one
record, so that a model behaves elsewhere as it does here.
"""

import contextlib
import logging
from dataclasses import dataclass
from typing import Any

from gpt2._data.chat.chat_format import ChatTemplate
from gpt2._settings import checked, settings_of
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.config import SampleConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

SAMPLING_NUMBERS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Our names for the settings of sampling, by those of transformers.
_SAMPLING = {name: name for name in SAMPLING_NUMBERS} | {"stop_strings": "stop"}
LABELS = "answer_labels"  # our own key, for the only answers that a classifier gives
NOT_FOLLOWED = ("typical_p", "no_repeat_ngram_size", "bad_words_ids")


@dataclass(frozen=True)
class Conventions:
    start: int | None  # the token that a template gets as `bos_token`
    ends: tuple[int, ...]  # end-of-text, then any token that ends a turn, then any others
    sampling: dict[str, Any]  # the fields of a SampleConfig that the model sets
    generation_config: dict[str, Any]  # for an export: the model's own, with these tokens
    labels: tuple[str, ...]  # if the model is a classifier


def conventions_of(tokenizer: Tokenizer, stored: dict[str, Any]) -> Conventions:
    """Read a model's conventions from its tokenizer and its `stored` generation_config.json."""
    template, special = ChatTemplate(tokenizer), tokenizer.special_ids
    ends = [tokenizer.end_of_text]
    if not template.is_plain:
        with contextlib.suppress(UserError):  # only those who use a broken template need to hear
            _, turn_ends = template.special_tokens_around_answers()
            ends += [special[token] for token in turn_ends]

    # A list with no special token is a leftover, such as the 2 that LlamaConfig has by default.
    listed = stored.get("eos_token_id")
    listed = [x for x in (listed if isinstance(listed, list) else [listed]) if type(x) is int]
    if set(listed) & set(special.values()):
        ends += [token for token in listed if 0 <= token < tokenizer.vocab_size]
    ends = list(dict.fromkeys(ends))

    start = special.get(template.tokens.get("bos_token", ""), next(iter(tokenizer.start_ids), None))
    exported = stored | {
        "bos_token_id": ends[0] if start is None else start,  # it stands in for an empty prompt
        "eos_token_id": ends if len(ends) > 1 else ends[0],
    }
    labels = tuple(map(str, stored.get(LABELS) or ()))
    return Conventions(start, tuple(ends), _sampling(stored), exported, labels)


def _sampling(stored: dict[str, Any]) -> dict[str, Any]:
    sampling = {}
    for key, name in _SAMPLING.items():
        if stored.get(key) is not None:
            try:
                sampling[name] = checked(settings_of(SampleConfig)[name], stored[key])
            except UserError as error:
                log.warning("Ignoring the %s of the model's generation config: %s.", key, error)
    if stored.get("do_sample"):
        return {"temperature": 1.0, "top_k": 50} | sampling  # transformers does not save these
    # As in transformers, the others count only with `do_sample`.
    sampling = {
        name: value for name, value in sampling.items() if name in ("repetition_penalty", "stop")
    }
    return sampling | ({"temperature": 0.0} if stored.get("do_sample") is False else {})
