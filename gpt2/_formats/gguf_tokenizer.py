"""A tokenizer as a GGUF file holds it, and the way back.

llama.cpp has two tokenizers that we know. Its byte-level BPE takes the tokens and the merges, but
only a name for the pre-tokenizer, which splits text into words, so it must know that one. Its
SentencePiece takes the tokens and a score for each, and merges the best pair first.
"""

import contextlib
import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpt2._data.chat.chat_format import ChatTemplate
from gpt2._formats.conventions import Conventions
from gpt2._io.files import json_bytes
from gpt2._tokenizer.tokenizer_files import (
    CONFIG,
    LLAMA3_WORDS,
    QWEN_WORDS,
    SPACE,
    WHOLE,
    as_stored,
    sentencepiece_decoder,
    starting_with,
    steps_of,
)
from gpt2._tokenizer.tokenizers import Tokenizer, parsed_files
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # its kinds of token
ENDS = ("eos", "eot", "eom")  # the ends of a text, a turn and a message. It stops at each.

# Mistral's later tokenizers also cut a word where small letters give way to capitals.
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_TEKKEN_WORDS = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The steps of each pre-tokenizer, by llama.cpp's names. Exports take the first name that fits.
_SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt"), ("GPT-2's words",)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), ("single digits", "GPT-2's words")),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (QWEN_WORDS, "bytes")),
    **dict.fromkeys(("llama-bpe", "llama3", "dbrx", "smaug-bpe"), (LLAMA3_WORDS, "bytes")),
    "tekken": (_TEKKEN_WORDS, "bytes"),
}
# In these a word that is a token skips the merges, and by default a text gets a start token.
_LIKE_LLAMA3 = ("llama-bpe", "llama3", "tekken")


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
    keeps_matches = [("Isolated", False), ("Removed", True)]  # and our patterns match all the text
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in keeps_matches:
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
    steps: tuple[Any, ...] = tuple(map(_step_name, steps_of(first, "pretokenizers")))
    names = (name for name, own in _SPLITTINGS.items() if own == steps)
    return next((x for x in names if model["ignore_merges"] == (x in _LIKE_LLAMA3)), None)


def _is_sentencepiece(described: dict[str, Any]) -> bool:
    """Whether it is a BPE over characters that falls back on bytes, and only rewrites spaces."""
    model, first = described["model"], described["pre_tokenizer"] or {}
    allowed = [
        {"type": "Prepend", "prepend": SPACE},
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    ]
    return (
        bool(model.get("byte_fallback"))
        and model["type"] == "BPE"
        and all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256))
        and all(step in allowed for step in steps_of(described["normalizer"], "normalizers"))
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
    if len(conventions.ends) > len(ENDS):
        unnamed = tokenizer.decode(conventions.ends[len(ENDS) :])
        log.warning("llama.cpp stops at three tokens, so give it these as stops: %s.", unnamed)
    start = (*tokenizer.start_ids, conventions.generation_config["bos_token_id"])[0]
    # llama.cpp would put it before chats too, also if their template does not.
    starts_chats = _opening(tokenizer).startswith(tokenizer.decode(tokenizer.start_ids))
    return {
        "bos_token_id": start,
        "add_bos_token": bool(tokenizer.start_ids) and starts_chats,
        **{f"{kind}_token_id": end for kind, end in zip(ENDS, conventions.ends, strict=False)},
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
            "only a BPE in the style of GPT-2, GPT-NeoX, SmolLM, Qwen, Llama, Mistral, Granite or "
            "Gemma is written as GGUF, and this tokenizer is another kind"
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


def _byte_level_in(fields: dict[str, Any], vocab: dict[str, int]) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    if (name := fields.get("pre")) not in _SPLITTINGS:
        raise UserError(f"it splits text as {name} does, which is not supported")
    known = {
        "GPT-2's words": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        "single digits": pre_tokenizers.Digits(individual_digits=True),
    }
    steps = [known.get(x) or pre_tokenizers.Split(Regex(x), "isolated") for x in _SPLITTINGS[name]]
    pairs = (tuple(merge.split(" ")) for merge in fields["merges"])
    merges = [pair for pair in pairs if "".join(pair) in vocab]
    whole = Tokenizer(models.BPE(vocab, merges, ignore_merges=name in _LIKE_LLAMA3))
    whole.pre_tokenizer = pre_tokenizers.Sequence(steps) if steps[1:] else steps[0]
    whole.decoder = decoders.ByteLevel()
    return whole


def _sentencepiece_in(fields: dict[str, Any], vocab: dict[str, int]) -> Any:
    """Any two tokens that spell a third are a merge, whose rank follows that one's score."""
    from tokenizers import Tokenizer, models, normalizers

    by_score = sorted(vocab, key=lambda token: -fields["scores"][vocab[token]])
    pairs = ((token[:cut], token[cut:]) for token in by_score for cut in range(1, len(token)))
    merges = [(left, right) for left, right in pairs if left in vocab and right in vocab]
    whole = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    adds_space = fields.get("add_space_prefix", True)
    prefix = [normalizers.Prepend(SPACE)] if adds_space else []
    whole.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    whole.decoder = sentencepiece_decoder(adds_space)
    return whole


def _files_of(fields: dict[str, Any], templates: dict[str, str]) -> dict[str, bytes]:
    from tokenizers import AddedToken

    build = {"gpt2": _byte_level_in, "llama": _sentencepiece_in}.get(fields.get("model", ""))
    if build is None:
        raise UserError(f"its kind is {fields.get('model')}, which is not supported")
    tokens, kinds = fields["tokens"], fields["token_type"]
    count = max(number for number, kind in enumerate(kinds) if kind != _UNUSED) + 1
    whole = build(fields, {token: number for number, token in enumerate(tokens[:count])})
    whole.add_tokens([
        AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
        for token, kind in zip(tokens, kinds, strict=True)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ])  # fmt: skip

    ids = {x: fields[f"{x}_id"] for x in ("bos_token", "eos_token") if f"{x}_id" in fields}
    config = {role: tokens[number] for role, number in ids.items()}
    is_usual = fields["model"] == "llama" or fields.get("pre") in _LIKE_LLAMA3
    if fields.get("add_bos_token", is_usual):
        whole.post_processor = starting_with(whole, [ids["bos_token"]])
    config["chat_template"] = as_stored(templates) if templates else None
    return {WHOLE: whole.to_str().encode(), CONFIG: json_bytes(config)}


def files_in(keys: dict[str, Any], origin: Path) -> dict[str, bytes]:
    """The files, in Hugging Face's formats, of the tokenizer that a GGUF file's keys describe."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items()}
    templates = {
        key.removeprefix("tokenizer.chat_template").lstrip(".") or "default": source
        for key, source in keys.items()
        if key.startswith("tokenizer.chat_template") and isinstance(source, str)
    }
    try:
        return _files_of(fields, templates)
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise UserError(
            f"the tokenizer in {origin} cannot be used ({error}): pass the model's own --tokenizer"
        ) from error
