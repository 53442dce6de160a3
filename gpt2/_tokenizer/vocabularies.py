"""The two engines behind a `FileTokenizer`: tiktoken, and Hugging Face's `tokenizers`."""

import functools
import itertools
import json
import re
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from gpt2._tokenizer import safe_cuts
from gpt2._tokenizer.tokenizer_files import END_OF_TEXT, TokenizerFiles, unspell
from gpt2.errors import UserError

if TYPE_CHECKING:
    import tiktoken

_USUAL_END_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def _joined(documents: Sequence[Any], between: Sequence[int]) -> NDArray[Any]:
    pieces = [piece for ids in documents for piece in (between, ids)][1:]
    return np.concatenate(pieces, dtype=np.uint32, casting="unsafe")


class PlainVocabulary:
    """A byte-level BPE with exactly GPT-2's rules, which tiktoken runs several times faster."""

    cuts: re.Pattern[str] | None = safe_cuts.LIKE_GPT2
    start_ids: tuple[int, ...] = ()

    @staticmethod
    def fits(vocab: dict[str, int], merges: list[tuple[str, str]]) -> bool:
        """Whether the ids are the bytes, the merges in order, and the end-of-text token."""
        merged = [vocab[left + right] for left, right in merges]
        is_numbered = sorted(vocab.values()) == list(range(256 + len(merges) + 1))
        # tiktoken merges in order of id, so the ids must rise as the merges do.
        is_in_order = all(earlier < later for earlier, later in itertools.pairwise(merged))
        return END_OF_TEXT in vocab and is_numbered and is_in_order

    def __init__(self, files: TokenizerFiles) -> None:
        import tiktoken
        from tiktoken_ext.openai_public import r50k_pat_str

        vocab, _ = files.vocab_and_merges
        self.size = self.size_without_added = len(vocab)
        self.end_of_text = vocab[END_OF_TEXT]
        self.special_ids = {END_OF_TEXT: self.end_of_text}
        ranks = {unspell(token): rank for token, rank in vocab.items() if token != END_OF_TEXT}
        self._build = functools.partial(
            tiktoken.Encoding,
            files.origin,
            pat_str=r50k_pat_str,
            mergeable_ranks=ranks,
            special_tokens=self.special_ids,
        )
        self._per_thread = threading.local()

    @property
    def _encoding(self) -> "tiktoken.Encoding":
        """This thread's own encoder: sharing one between threads is a quarter slower."""
        if not hasattr(self._per_thread, "encoding"):
            self._per_thread.encoding = self._build()
        return cast("tiktoken.Encoding", self._per_thread.encoding)

    def encode(self, texts: Sequence[str]) -> NDArray[Any]:
        if len(texts) > 1 and any(END_OF_TEXT in text for text in texts):
            return _joined([self.encode([text]) for text in texts], [self.end_of_text])
        # One long call replaces many short ones, so that threads spend less time on the GIL.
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

    def byte_length(self, token: int) -> int:
        return len(self.token_bytes(token))


class LibraryVocabulary:
    """Any tokenizer that Hugging Face's `tokenizers` runs."""

    def __init__(self, files: TokenizerFiles) -> None:
        from tokenizers import Tokenizer

        whole = files.whole_tokenizer()
        self.size: int = max(whole.get_vocab().values(), default=0) + 1
        self.size_without_added: int = whole.get_vocab_size(with_added_tokens=False)
        names = [files.special_token("eos_token"), *_USUAL_END_NAMES]
        ids = [whole.token_to_id(name) for name in names if name is not None]
        if not any(token is not None for token in ids):
            raise UserError(
                f"the tokenizer of {files.origin} has no end-of-text token such as {END_OF_TEXT}: "
                'name one as "eos_token" in a tokenizer_config.json beside it'
            )
        self.end_of_text: int = next(token for token in ids if token is not None)
        self.start_ids = files.start_ids(whole)
        added = whole.get_added_tokens_decoder()
        self.special_ids = {token.content: n for n, token in added.items() if token.special}
        self.special_ids[whole.id_to_token(self.end_of_text)] = self.end_of_text
        self._between = [self.end_of_text]
        if self.start_ids != (self.end_of_text,):
            self._between += self.start_ids

        # The library encodes all special tokens as text, or none. Only <|endoftext|> should stay
        # text, so the others become ordinary added tokens, which always get their ids.
        described = json.loads(whole.to_str())
        if not files.config.get("split_special_tokens"):
            for token in described["added_tokens"]:
                token["special"] = token["content"] == END_OF_TEXT
        self._tokenizer = Tokenizer.from_str(json.dumps(described))
        self._tokenizer.encode_special_tokens = True
        self.cuts = safe_cuts.for_tokenizer(described)
        self._decoder_kind = (described["decoder"] or {}).get("type")

    def encode(self, texts: Sequence[str]) -> NDArray[Any]:
        try:
            encoded = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        except Exception as error:  # the library raises nothing more specific
            raise UserError(self._explain_failure(texts, error)) from error
        return _joined([np.array(each.ids, np.uint32) for each in encoded], self._between)

    def _explain_failure(self, texts: Sequence[str], error: Exception) -> str:
        characters = sorted({character for text in texts for character in text})
        unknown = [each for each in characters if self._tokenizer.token_to_id(each) is None]
        if self._decoder_kind == "Fuse" and unknown:  # it has a token for each character
            return f"the tokenizer has no token for {unknown[0]!r}: make one from all of your text"
        return f"the tokenizer cannot encode this text: {error}"

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        if self._decoder_kind not in ("ByteLevel", "Fuse"):
            raise UserError(
                "llm.c prints each token as fixed bytes, and this tokenizer's spaces depend on the "
                "neighbouring tokens, as in SentencePiece and WordPiece"
            )
        text = self.decode([token])
        if self._decoder_kind == "ByteLevel" and "\ufffd" in text:  # a part of a character
            return unspell(self._tokenizer.id_to_token(token) or "")
        return text.encode()

    def byte_length(self, token: int) -> int:
        if self._decoder_kind == "ByteLevel":
            return len(self.token_bytes(token))
        if re.fullmatch("<0x..>", self._tokenizer.id_to_token(token) or ""):  # SentencePiece's byte
            return 1
        # The first token of a text may lose its space, so it is the second that is measured.
        return len(self.decode([token, token]).encode()) - len(self.decode([token]).encode())
