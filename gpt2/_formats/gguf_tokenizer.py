"""A tokenizer as a GGUF file holds it.

The file has the tokens and the merges, but only a name for the pre-tokenizer, which splits text
into words. So a tokenizer can be written only if llama.cpp knows its pre-tokenizer.
"""

import json
from dataclasses import dataclass
from typing import Any

from gpt2._tokenizer.tokenizer_files import TokenizerFiles
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.errors import UserError

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5  # llama.cpp's kinds of token

# Qwen's and Llama 3's patterns differ only in how many digits a word may have.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTINGS = {
    ("GPT-2's words",): "gpt-2",
    ("single digits", "GPT-2's words"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}"), "bytes"): "qwen2",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"): "llama-bpe",
}


@dataclass(frozen=True)
class Vocabulary:
    """The tokenizer's fields in a GGUF file."""

    splitting: str
    tokens: list[str]  # one for each row of the embedding
    kinds: list[int]
    merges: list[str]
    start: int | None  # the token that comes before each text
    end: int
    chat_template: Any

    def add_to(self, writer: Any) -> None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.splitting)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.kinds)
        writer.add_token_merges(self.merges)
        writer.add_bos_token_id(self.end if self.start is None else self.start)
        writer.add_eos_token_id(self.end)
        writer.add_add_bos_token(self.start is not None)
        if self.chat_template is not None:
            writer.add_chat_template(self.chat_template)


def _step_name(step: dict[str, Any]) -> str | None:
    """What one step of a `tokenizers` pre-tokenizer does, in the terms of `_SPLITTINGS`."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "GPT-2's words" if step["use_regex"] else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "single digits"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return str(step["pattern"].get("Regex"))
    return None


def _splitting(described: dict[str, Any]) -> str | None:
    """llama.cpp's name for this pre-tokenizer, or None if it has none.

    llama.cpp does not normalise. NFC is allowed all the same, since ordinary text is already in it.
    """
    model, first = described["model"], described["pre_tokenizer"]
    is_normalised = described["normalizer"] not in (None, {"type": "NFC"})
    if model["type"] != "BPE" or first is None or is_normalised:
        return None
    steps: tuple[Any, ...] = tuple(map(_step_name, first.get("pretokenizers", [first])))
    name = _SPLITTINGS.get(steps)
    # llama.cpp implements `ignore_merges` for "llama-bpe", and only for that.
    return name if model["ignore_merges"] == (name == "llama-bpe") else None


def vocabulary_of(tokenizer: Tokenizer, rows: int) -> Vocabulary:
    """A tokenizer's GGUF fields, padded to `rows`. Refuses one that llama.cpp would get wrong."""
    files = TokenizerFiles(tokenizer.description, tokenizer.files())
    described = json.loads(files.whole_tokenizer(warn=False).to_str())
    splitting = _splitting(described)
    if splitting is None or len(tokenizer.start_ids) > 1:
        raise UserError(
            "only a byte-level BPE in the style of GPT-2, GPT-NeoX, SmolLM, Qwen or Llama 3 is "
            "written as GGUF, and this tokenizer is another kind"
        )

    known = {number: (text, _NORMAL) for text, number in described["model"]["vocab"].items()}
    for added in described["added_tokens"]:
        known[added["id"]] = added["content"], _CONTROL if added["special"] else _USER_DEFINED
    entries = [known.get(number, (f"[PAD{number}]", _UNUSED)) for number in range(rows)]
    merges = [" ".join(pair) for pair in described["model"]["merges"]]
    end = entries[tokenizer.end_of_text][0]
    return Vocabulary(
        splitting,
        tokens=[text for text, _ in entries],
        kinds=[kind for _, kind in entries],
        merges=merges or [f"{end} {end}"],  # llama.cpp needs one, and this one can never apply
        start=tokenizer.start_ids[0] if tokenizer.start_ids else None,
        end=tokenizer.end_of_text,
        chat_template=files.chat_template,
    )
