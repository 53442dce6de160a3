"""A tokenizer's files, made into something that encodes: by tiktoken, or by `tokenizers`."""

import functools
import json
import re
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from gpt2._io.files import parse_json, refuse_lfs_pointer
from gpt2.errors import UserError

if TYPE_CHECKING:
    import tiktoken

END_OF_TEXT = "<|endoftext|>"
_END_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")

# The files spell bytes as characters: visible Latin-1 as itself, the others from U+0100 on.
_HIDDEN = [*range(33), *range(127, 161), 173]
_TO_LATIN1 = {256 + index: byte for index, byte in enumerate(_HIDDEN)}
_FROM_LATIN1 = {byte: code for code, byte in _TO_LATIN1.items()}


# Places where GPT-2's pattern ends a piece whatever surrounds them, so that text may be cut there:
# after the last character before white space, after a letter or digit before punctuation, and
# between a letter and a digit. A match ends at such a place.
_GPT2_CUTS = re.compile(
    r"\S(?=[ \n\t])|[^\W_](?=[!-/:-@\[-`{-~\u3001\u3002\uff0c])|[A-Za-z](?=[0-9])"
)
# Those of them that also hold under Unicode normalisation, or when a first space is added.
_WORD_ENDS = re.compile(r"[^\W_](?= )")


def _joined(parts: Sequence[Any], end_of_text: int) -> NDArray[Any]:
    ends = [end_of_text]
    pieces = [piece for part in parts for piece in (ends, part)][1:]
    return np.concatenate(pieces, dtype=np.uint32, casting="unsafe")


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_FROM_LATIN1)


def _unspell(token: str) -> bytes:
    return token.translate(_TO_LATIN1).encode("latin-1")


class MergesVocabulary:
    """GPT-2's byte-pair encoding, from `vocab.json` and `merges.txt`."""

    cuts: re.Pattern[str] | None = _GPT2_CUTS

    def __init__(self, origin: str, vocab_file: bytes, merges_file: bytes) -> None:
        import tiktoken
        from tiktoken_ext.openai_public import r50k_pat_str

        vocab = parse_json(f"the vocab.json of {origin}", vocab_file)
        refuse_lfs_pointer(f"the merges.txt of {origin}", merges_file)
        try:
            self.end_of_text: int = vocab.pop(END_OF_TEXT)
            ranks = {_unspell(token): i for token, i in vocab.items()}
            lines = merges_file.decode("utf-8-sig").split("\n")
            pairs = [line.split() for line in lines if not line.startswith("#version")]
            merged = [vocab[left + right] for left, right in filter(None, pairs)]
            ids = sorted([*ranks.values(), self.end_of_text])
        except (KeyError, ValueError, TypeError) as error:
            raise UserError(
                f"the vocab.json and merges.txt of {origin} are not a GPT-2 style tokenizer: "
                f"{error!r}"
            ) from error
        self.size = len(ids)
        numbered = ids == list(range(self.size)) and all(type(i) is int for i in ids)
        spelled = sum(len(token) == 1 for token in ranks) == 256 == len(ranks) - len(merged)
        # tiktoken merges in order of id, so ids must rise as the merges do.
        if merged != sorted(merged) or not numbered or not spelled:
            raise UserError(
                f"the vocab.json of {origin} does not match its merges.txt: it must number the 256 "
                f"bytes, {END_OF_TEXT} and each merge, with no gaps and the merges in order"
            )
        self._build = functools.partial(
            tiktoken.Encoding, origin, pat_str=r50k_pat_str, mergeable_ranks=ranks,
            special_tokens={END_OF_TEXT: self.end_of_text},
        )  # fmt: skip
        self._of_thread = threading.local()

    @property
    def _encoding(self) -> "tiktoken.Encoding":
        """One for each thread: its pattern matcher is a quarter slower in all but its first."""
        if not hasattr(self._of_thread, "encoding"):
            self._of_thread.encoding = self._build()
        return cast("tiktoken.Encoding", self._of_thread.encoding)

    def encode(self, texts: Sequence[str]) -> NDArray[Any]:
        if len(texts) > 1 and any(END_OF_TEXT in text for text in texts):
            return _joined([self.encode([text]) for text in texts], self.end_of_text)
        # One long call, which threads can run side by side, in place of many short ones.
        ends = {END_OF_TEXT} if len(texts) > 1 else set()
        try:
            return np.asarray(
                self._encoding.encode_to_numpy(
                    END_OF_TEXT.join(texts), allowed_special=ends, disallowed_special=()
                )
            )
        except ValueError as error:
            raise UserError(
                f"tiktoken cannot split this text ({error}): it may hold a very long run of spaces"
            ) from error

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode(list(ids))

    def token_bytes(self, token: int) -> bytes:
        return self._encoding.decode_single_token_bytes(token)


def _splits_like_gpt2(stored: dict[str, Any]) -> bool:
    """Whether no token, and no rule of a tokenizer.json, reaches from a word into a space."""

    def steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
        return [stage] if stage and key not in stage else (stage or {}).get(key, [])

    normalisers = {step["type"] for step in steps(stored["normalizer"], "normalizers")}
    splitters = steps(stored["pre_tokenizer"], "pretokenizers")
    added = [token for token in stored["added_tokens"] if not token["special"]]
    return (
        normalisers <= {"NFC", "NFD", "NFKC", "NFKD"}
        and [(step["type"], step.get("use_regex")) for step in splitters] == [("ByteLevel", True)]
        and not stored["model"].get("dropout")
        and not any(re.search(r"\S ", token["content"]) for token in added)
        and not any(token["rstrip"] or token["single_word"] for token in added)
    )


class JsonVocabulary:
    """Any Hugging Face `tokenizer.json`. `config` is the tokenizer_config.json beside it."""

    def __init__(self, origin: str, file: bytes, config: bytes | None) -> None:
        from tokenizers import Tokenizer, decoders

        name = f"the tokenizer.json of {origin}"
        refuse_lfs_pointer(name, file)
        try:
            self._tokenizer = tokenizer = Tokenizer.from_str(file.decode("utf-8-sig"))
        except Exception as error:  # the library raises nothing more specific
            raise UserError(f"{name} is not a tokenizer: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True  # as text
        self._byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
        self.size: int = max(tokenizer.get_vocab().values(), default=0) + 1

        stated = config and parse_json(f"the tokenizer_config.json of {origin}", config)
        end = (stated or {}).get("eos_token")
        names = [end.get("content") if isinstance(end, dict) else end, *_END_NAMES]
        ids = [tokenizer.token_to_id(name) for name in names if isinstance(name, str)]
        if (found := next((i for i in ids if i is not None), None)) is None:
            raise UserError(
                f"{name} has no end-of-text token such as {END_OF_TEXT}: name one as "
                '"eos_token" in a tokenizer_config.json beside it'
            )
        self.end_of_text: int = found
        self.cuts = _WORD_ENDS if _splits_like_gpt2(json.loads(tokenizer.to_str())) else None

    def encode(self, texts: Sequence[str]) -> NDArray[Any]:
        try:
            encoded = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        except Exception as error:
            raise UserError(f"the tokenizer cannot encode this text: {error}") from error
        return _joined([np.array(each.ids, np.uint32) for each in encoded], self.end_of_text)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        text = self.decode([token])
        if self._byte_level and "\ufffd" in text:  # a part of a character
            return _unspell(self._tokenizer.id_to_token(token) or "")
        return text.encode()
