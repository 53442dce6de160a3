"""Where a long text may be cut without changing its token ids, so that it tokenises in parallel.

Each pattern's match ends at such a place. Which places are safe depends on the pre-tokenizer, which
splits text into words before BPE merges within them.
"""

import re
from typing import Any

from gpt2._tokenizer.tokenizer_files import steps_of

# GPT-2's pattern ends a word at these places, whatever surrounds them: before white space, after a
# letter or digit that punctuation follows, and between a letter and a digit.
_BEFORE_WHITE_SPACE = r"\S(?=[ \n\t])"
_WITHIN_A_LINE = r"[^\W_](?=[!-/:-@\[-`{-~\u3001\u3002\uff0c])|[A-Za-z](?=[0-9])"
LIKE_GPT2 = re.compile(f"{_BEFORE_WHITE_SPACE}|{_WITHIN_A_LINE}")
ANYWHERE = re.compile(r"[\s\S]")

# The patterns of Llama 3 and Qwen start like this. They join punctuation to the line end after it.
_LLAMA_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
_AFTER_A_WORD = r"[^\W_](?=[ \n\t])"


def _by_word_rules(described: dict[str, Any]) -> str | None:
    """The pattern that the pre-tokenizer allows, ignoring added tokens; or None."""
    normalisers = {step["type"] for step in steps_of(described["normalizer"], "normalizers")}
    steps, model = steps_of(described["pre_tokenizer"], "pretokenizers"), described["model"]
    if not normalisers <= {"NFC", "NFD", "NFKC", "NFKD"} or model.get("dropout"):
        return None
    if not steps:
        has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        is_by_character = model.get("merges") == [] and not has_affixes and not normalisers
        is_exact = not model.get("fuse_unk") and not model.get("ignore_merges")
        return ANYWHERE.pattern if is_by_character and is_exact else None

    *earlier, last = steps
    if last["type"] != "ByteLevel":
        return None
    if not last["use_regex"]:
        patterns = [step.get("pattern", {}).get("Regex", "") for step in earlier]
        is_llamas = len(patterns) == 1 and patterns[0].startswith(_LLAMA_PATTERN)
        return _AFTER_A_WORD if is_llamas else None
    if any(step["type"] != "Digits" for step in earlier):
        return None
    if last["add_prefix_space"]:  # a piece that starts with no space would be given one
        return r"\S(?= )"
    if normalisers:  # normalising can turn a letter into one that ends in a mark or a bracket
        return _BEFORE_WHITE_SPACE
    return LIKE_GPT2.pattern


def for_tokenizer(described: dict[str, Any]) -> re.Pattern[str] | None:
    """The pattern for the content of a tokenizer.json, or None if no place is known to be safe."""
    pattern, added = _by_word_rules(described), described["added_tokens"]
    matched = [token for token in added if not token["special"]]
    if pattern is None or any(token["single_word"] for token in matched):
        return None

    # No cut may fall between two characters that stand side by side in an added token.
    pairs = set()
    for token in matched:
        text = token["content"]
        pairs |= {text[at : at + 2] for at in range(len(text) - 1)}
        if token["rstrip"]:  # it takes in the white space after it
            pairs |= {text[-1] + space for space in " \n\t"}
    if pattern == ANYWHERE.pattern and any(x["lstrip"] or x["rstrip"] for x in matched):
        return None
    if pairs:
        pattern = rf"(?:{pattern})(?=[\s\S](?<!{'|'.join(map(re.escape, sorted(pairs)))}))"
    return re.compile(pattern)
