"""A tokenizer as a GGUF file holds it.

llama.cpp has two tokenizers that we write. Its byte-level BPE takes the tokens and the merges, but
only a name for the pre-tokenizer, which splits text into words, so it must know that one. Its
SentencePiece takes the tokens and a score for each, and merges the best pair first.
"""

import contextlib
import json
import logging
import re
from dataclasses import dataclass
from typing import Any

from gpt2._data.chat.chat_format import ChatTemplate
from gpt2._formats.conventions import Conventions
from gpt2._tokenizer.tokenizer_files import LLAMA3_WORDS, QWEN_WORDS, SPACE, as_stored
from gpt2._tokenizer.tokenizers import Tokenizer, parsed_files
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = 1, 3, 4, 5, 6  # its kinds of token
_ENDS = ("eos", "eot", "eom")  # the ends of a text, a turn and a message. It stops at each.

# Mistral's later tokenizers also cut a word where small letters give way to capitals.
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_TEKKEN_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN_WORDS += r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITTINGS = {
    ("GPT-2's words",): "gpt-2",
    ("single digits", "GPT-2's words"): "smollm",
    (QWEN_WORDS, "bytes"): "qwen2",
    (LLAMA3_WORDS, "bytes"): "llama-bpe",
    (_TEKKEN_WORDS, "bytes"): "tekken",
}


@dataclass(frozen=True)
class Vocabulary:
    """The tokenizer's fields in a GGUF file."""

    fields: dict[str, Any]  # by their keys, less "tokenizer.ggml."
    conventions: Conventions
    chat_templates: dict[str, str]

    def add_to(self, writer: Any) -> None:
        adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}
        for key, value in self.fields.items():
            adders.get(type(value), writer.add_array)(f"tokenizer.ggml.{key}", value)
        if self.chat_templates:
            writer.add_chat_template(as_stored(self.chat_templates))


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
    # llama.cpp implements `ignore_merges` for these two, and only for them.
    return name if model["ignore_merges"] == (name in ("llama-bpe", "tekken")) else None


def _is_sentencepiece(described: dict[str, Any]) -> bool:
    """Whether it is a BPE over characters that falls back on bytes, and only rewrites spaces."""
    model, first = described["model"], described["pre_tokenizer"] or {}
    normaliser = described["normalizer"] or {"normalizers": []}
    allowed = [
        {"type": "Prepend", "prepend": SPACE},
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    ]
    return (
        bool(model.get("byte_fallback"))
        and model["type"] == "BPE"
        and all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256))
        and all(step in allowed for step in normaliser.get("normalizers", [normaliser]))
        and (
            first.get("type", "Metaspace") == "Metaspace" or first.get("pattern") == {"String": " "}
        )
    )


def _scores(model: dict[str, Any], tokens: list[str]) -> list[float]:
    """Each token's score for llama.cpp, which is higher the earlier the merge that makes it."""
    ranks = {
        left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))
    }
    merges, vocab = set(map(tuple, model["merges"])), model["vocab"]
    for token in ranks:
        pairs = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        if any(x[0] in vocab and x[1] in vocab and x not in merges for x in pairs):
            log.warning(
                "llama.cpp joins any two tokens that spell a third, and this tokenizer only those "
                "in its merges. So a few words may get other ids there."
            )
            break
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _adds_spaces(tokenizer: Tokenizer, whole: Any, has_template: bool) -> bool:
    """Whether llama.cpp should add spaces as SentencePiece does.

    llama.cpp puts a space both before a text and after each special token, or else nowhere.
    """
    end = tokenizer.decode([tokenizer.end_of_text])
    at_start = whole.encode("a", add_special_tokens=False).tokens[0].startswith(SPACE)
    after_special = whole.encode(f"{end}a", add_special_tokens=False).tokens[1].startswith(SPACE)
    if at_start == after_special:
        return bool(at_start)
    if has_template:
        log.warning(
            "llama.cpp gives our ids for chats. For a plain prompt it does so if that starts with "
            "a space, which this tokenizer adds by itself."
        )
    else:
        log.info("In llama.cpp, text that follows a special token gets a space, unlike here.")
    return not has_template


def _templates(tokenizer: Tokenizer, conventions: Conventions, lacks_space: bool) -> dict[str, str]:
    """The chat templates, changed where llama.cpp would make other prompts of them than we do."""
    templates, opening = parsed_files(tokenizer).chat_templates, _opening(tokenizer)
    for name, source in templates.items():
        if conventions.start is None and "bos_token" in source:  # llama.cpp always has one
            templates[name] = source = "{% set bos_token = '' %}" + source
        if lacks_space and not opening.startswith((" ", *tokenizer.special_ids)):
            templates[name] = "{{ ' ' }}" + source
    return templates


def _opening(tokenizer: Tokenizer) -> str:
    """What a chat's prompt has before the first question."""
    with contextlib.suppress(UserError):  # only those who use a broken template need to hear
        return ChatTemplate(tokenizer).around("user")[0]
    return tokenizer.decode(tokenizer.start_ids)


def _token_fields(tokenizer: Tokenizer, conventions: Conventions) -> dict[str, Any]:
    if len(conventions.ends) > len(_ENDS):
        unnamed = tokenizer.decode(conventions.ends[len(_ENDS) :])
        log.warning("llama.cpp stops at three tokens, so give it these as stops: %s.", unnamed)
    start = (*tokenizer.start_ids, conventions.generation_config["bos_token_id"])[0]
    # llama.cpp would put it before chats too, also if their template does not.
    starts_chats = _opening(tokenizer).startswith(tokenizer.decode(tokenizer.start_ids))
    return {
        "bos_token_id": start,
        "add_bos_token": bool(tokenizer.start_ids) and starts_chats,
        **{f"{kind}_token_id": end for kind, end in zip(_ENDS, conventions.ends, strict=False)},
        "eos_token_ids": list(conventions.ends),  # for Ollama
    }


def vocabulary_of(tokenizer: Tokenizer, rows: int, conventions: Conventions) -> Vocabulary:
    """A tokenizer's GGUF fields, padded to `rows`. Refuses one that llama.cpp would get wrong."""
    files = parsed_files(tokenizer)
    whole = files.whole_tokenizer()
    described = json.loads(whole.to_str())
    model, splitting = described["model"], _splitting(described)
    if not (splitting or _is_sentencepiece(described)) or len(tokenizer.start_ids) > 1:
        raise UserError(
            "only a BPE in the style of GPT-2, GPT-NeoX, SmolLM, Qwen, Llama, Mistral or Gemma "
            "is written as GGUF, and this tokenizer is another kind"
        )

    known = {}
    for text, number in model["vocab"].items():
        is_byte = not splitting and re.fullmatch("<0x[0-9A-F]{2}>", text)
        known[number] = text, _BYTE if is_byte else _NORMAL
    for added in described["added_tokens"]:
        text = added["content"]
        if SPACE in text and not splitting:  # as in Gemma's runs of spaces
            if text in model["vocab"] and not added["normalized"]:
                continue  # text has real spaces, so only the merges ever make it
            text = text.replace(SPACE, " ")  # llama.cpp writes an added token as it is spelt
        known[added["id"]] = text, _CONTROL if added["special"] else _USER_DEFINED
    entries = [known.get(number, (f"[PAD{number}]", _UNUSED)) for number in range(rows)]
    tokens = [text for text, _ in entries]
    fields = {"tokens": tokens, "token_type": [kind for _, kind in entries]}
    fields |= _token_fields(tokenizer, conventions)

    rules: dict[str, Any]
    lacks_space = False
    if splitting:
        end = tokens[tokenizer.end_of_text]  # llama.cpp needs a merge, and this one never applies
        merges = [" ".join(pair) for pair in model["merges"]] or [f"{end} {end}"]
        rules = {"model": "gpt2", "pre": splitting, "merges": merges}
    else:
        adds_spaces = _adds_spaces(tokenizer, whole, bool(files.chat_templates))
        lacks_space = not adds_spaces and whole.encode("a").ids == whole.encode(" a").ids
        rules = {
            "model": "llama",
            "scores": _scores(model, tokens),
            "add_space_prefix": adds_spaces,
        }
    return Vocabulary(rules | fields, conventions, _templates(tokenizer, conventions, lacks_space))
