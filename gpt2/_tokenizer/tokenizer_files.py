"""A tokenizer's files in Hugging Face's formats, read as transformers reads them.

The vocabulary is in tokenizer.json, or in vocab.json and merges.txt. Files beside those may add
tokens, say which are special, and hold a chat template.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from gpt2._io.files import json_bytes, parse_json, refuse_lfs_pointer
from gpt2.errors import UserError

END_OF_TEXT = "<|endoftext|>"

VOCAB, MERGES, WHOLE = "vocab.json", "merges.txt", "tokenizer.json"
CONFIG, SPECIAL, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEMPLATE = "chat_template.jinja"
# transformers keeps further templates in a folder, and a checkpoint keeps them beside the first.
TEMPLATE_FILES = {"default": TEMPLATE} | {
    x: f"chat_template.{x}.jinja" for x in ("tool_use", "rag")
}
SIDE_FILES = (CONFIG, SPECIAL, ADDED, *TEMPLATE_FILES.values())
FILE_NAMES = (VOCAB, MERGES, WHOLE, *SIDE_FILES)

# transformers adds missing special tokens in this order, which decides their ids.
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# These classes of transformers 5 take only the vocabulary from a tokenizer.json.
_BYTE_LEVEL_CLASSES = ("GPT2Tokenizer", "GPTNeoXTokenizer")
# The start token that a class has if the config names none.
_USUAL_STARTS = dict.fromkeys(_BYTE_LEVEL_CLASSES, END_OF_TEXT) | {"LlamaTokenizer": "<s>"}

# How Qwen and Llama 3 split text into words. They differ only in how many digits a word may have.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS = _WORDS.replace("DIGITS", r"\p{N}")
LLAMA3_WORDS = _WORDS.replace("DIGITS", r"\p{N}{1,3}")
SPACE = "\u2581"  # how SentencePiece writes one

# The files spell bytes as characters: visible Latin-1 as itself, the others from U+0100 on.
_HIDDEN = [*range(33), *range(127, 161), 173]
_TO_LATIN1 = {256 + index: byte for index, byte in enumerate(_HIDDEN)}
_FROM_LATIN1 = {byte: code for code, byte in _TO_LATIN1.items()}


def spell(token: bytes) -> str:
    """A token's bytes as the characters that stand for them in a byte-level BPE's files."""
    return token.decode("latin-1").translate(_FROM_LATIN1)


def unspell(token: str) -> bytes:
    """The inverse of `spell`."""
    return token.translate(_TO_LATIN1).encode("latin-1")


def _as_entry(token: Any) -> dict[str, Any]:
    """A special token as a dictionary. The files hold either that or only its text."""
    entry = token if isinstance(token, dict) else {"content": token, "normalized": False}
    return entry | {"special": True}


def as_stored(templates: dict[str, str]) -> Any:
    """Chat templates as a tokenizer's config and a GGUF file hold them: one text, or a list."""
    if list(templates) == ["default"]:
        return templates["default"]
    return [{"name": name, "template": source} for name, source in templates.items()]


def steps_of(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """The steps of a normaliser or pre-tokenizer, which may be one step or a sequence."""
    return [] if stage is None else list(stage.get(key, [stage]))


def sentencepiece_decoder(strips_space: bool) -> Any:
    """SentencePiece's way back to text. `strips_space` drops the space that it put before one."""
    from tokenizers import decoders

    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if strips_space:
        steps.append(decoders.Strip(" ", 1))
    return decoders.Sequence(steps)


def starting_with(tokenizer: Any, ids: Sequence[int]) -> Any:
    """A post-processor that adds these start ids, and no </s> or [SEP] after a prompt."""
    from tokenizers import processors

    if not ids:
        return processors.ByteLevel(trim_offsets=False)
    start = {"id": "start", "ids": list(ids), "tokens": list(map(tokenizer.id_to_token, ids))}
    return processors.TemplateProcessing("start $A", "start $A $B:1", [start])


class TokenizerFiles:
    """Parses a tokenizer's files. `contents` has their bytes, and `origin` is for messages."""

    def __init__(self, origin: str, contents: Mapping[str, bytes]) -> None:
        self.origin, self.contents = origin, contents

    def _json(self, name: str) -> dict[str, Any]:
        if name not in self.contents:
            return {}
        return parse_json(f"the {name} of {self.origin}", self.contents[name])

    def _text(self, name: str) -> str:
        path = f"the {name} of {self.origin}"
        refuse_lfs_pointer(path, self.contents[name])
        try:
            return self.contents[name].decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 at byte {error.start:,}: save it so") from error

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """tokenizer_config.json, merged with the special_tokens_map.json of older models."""
        config = self._json(CONFIG)
        return config if "added_tokens_decoder" in config else config | self._json(SPECIAL)

    def special_token(self, key: str) -> str | None:
        """The text of the token that the config names under a key such as "eos_token"."""
        content = _as_entry(self.config.get(key)).get("content")
        return content if isinstance(content, str) else None

    def named_tokens(self) -> dict[str, str]:
        """All the tokens that the config names under such keys."""
        keys = [key for key in self.config if key.endswith("_token")]
        return {key: text for key in keys if (text := self.special_token(key))}

    @property
    def class_name(self) -> str:
        """The class of transformers that the config names."""
        return str(self.config.get("tokenizer_class") or "").removesuffix("Fast")

    def start_token(self, added_to_texts: str) -> str | None:
        """What transformers gives a template as `bos_token`. Many tokenizers have none."""
        if "bos_token" in self.config:
            return self.special_token("bos_token")
        usual = "GPT2Tokenizer" if WHOLE not in self.contents else ""
        return added_to_texts or _USUAL_STARTS.get(self.class_name or usual)

    @property
    def chat_templates(self) -> dict[str, str]:
        """The templates by their names, of which the usual one is "default"."""
        listed = self.config.get("chat_template")
        if not isinstance(listed, list):
            listed = [{"name": "default", "template": listed}]
        templates = {str(x.get("name")): x.get("template") for x in listed if isinstance(x, dict)}
        for name, file in TEMPLATE_FILES.items():
            if file in self.contents:
                templates[name] = self._text(file).replace("\r\n", "\n")
        return {name: str(source) for name, source in templates.items() if source}

    def _extra_special_tokens(self) -> list[dict[str, Any]]:
        extra = self.config.get("extra_special_tokens")
        extra = extra or self.config.get("additional_special_tokens") or []
        return [
            _as_entry(token) for token in (extra.values() if isinstance(extra, dict) else extra)
        ]

    @functools.cached_property
    def _added_tokens(self) -> list[dict[str, Any]]:
        """The tokens that the side files add, in the order in which they get their ids."""
        try:
            keys = [f"{role}_token" for role in _ROLES]
            keys += [key for key in self.named_tokens() if key not in keys]
            special = [_as_entry(self.config[key]) for key in keys if self.special_token(key)]
            special += self._extra_special_tokens()
            names = {entry["content"] for entry in special}
            numbered = self.config.get("added_tokens_decoder")
            if numbered is None:
                numbered = {
                    number: _as_entry(text) if text in names else {"content": text}
                    for text, number in self._json(ADDED).items()
                }
            entries = [entry | {"id": int(number)} for number, entry in numbered.items()]
            entries = [*sorted(entries, key=lambda entry: entry["id"]), *special]
            if not all(isinstance(entry["content"], str) for entry in entries):
                raise TypeError("a token is not text")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"the added tokens of {self.origin} are damaged: {error!r}") from error
        return entries

    @property
    def is_bare_pair(self) -> bool:
        """Whether this is just a vocab.json and merges.txt, which no side file changes."""
        if WHOLE in self.contents:
            return False
        options = ("add_prefix_space", "add_bos_token")
        added = {entry["content"] for entry in self._added_tokens}
        return added <= {END_OF_TEXT} and not any(self.config.get(option) for option in options)

    @functools.cached_property
    def vocab_and_merges(self) -> tuple[dict[str, int], list[tuple[str, str]]]:
        vocab, text = self._json(VOCAB), self._text(MERGES)
        mismatch = f"the {VOCAB} of {self.origin} does not match its {MERGES}"
        if not all(type(number) is int and 0 <= number < 2**32 for number in vocab.values()):
            raise UserError(f"the {VOCAB} of {self.origin} must give each token a number")
        if not all(spell(bytes([byte])) in vocab for byte in range(256)):
            raise UserError(
                f"the {VOCAB} of {self.origin} lacks some of the 256 bytes, so it is not in "
                f"GPT-2's style: save the tokenizer as a {WHOLE}"
            )
        merges = []
        for number, line in enumerate(text.split("\n"), 1):
            pair = line.split()
            if not pair or line.startswith("#version"):
                continue
            if len(pair) != 2 or not all(token in vocab for token in (*pair, "".join(pair))):
                raise UserError(f"{mismatch}: line {number:,} is no merge of two of its tokens")
            merges.append((pair[0], pair[1]))
        return vocab, merges

    def stored_tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` of the vocabulary's own files, without the side files."""
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        if WHOLE not in self.contents:
            tokenizer = Tokenizer(models.BPE(*self.vocab_and_merges))
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            tokenizer.decoder = decoders.ByteLevel()
            if tokenizer.token_to_id(END_OF_TEXT) is not None:
                tokenizer.add_special_tokens([END_OF_TEXT])
            return tokenizer
        name, text = f"the {WHOLE} of {self.origin}", self._text(WHOLE)
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing more specific
            raise UserError(f"{name} is not a tokenizer: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def with_rules_of_class(self, model_type: str | None) -> Mapping[str, bytes]:
        """The files, with a tokenizer.json that has the rules which transformers' class adds.

        A checkpoint stores the result. So one that was saved without these rules keeps its ids.
        """
        from tokenizers import Regex, normalizers, pre_tokenizers

        if self.class_name == "Qwen2Tokenizer" and WHOLE not in self.contents:
            tokenizer = self.whole_tokenizer()
            tokenizer.normalizer = normalizers.NFC()
            words = pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated")
            as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        elif model_type in ("mistral", "ministral"):  # for these, AutoTokenizer ignores the class
            return self.contents
        elif self.class_name == "LlamaTokenizer" and b"<0x0A>" in self.contents.get(WHOLE, b""):
            # The space that starts a text comes after each special token too, if `legacy` is set.
            tokenizer = self.stored_tokenizer()
            scheme = "always" if self.config.get("legacy") else "first"
            if self.config.get("add_prefix_space") is False:
                scheme = "never"
            tokenizer.normalizer, tokenizer.decoder = None, sentencepiece_decoder(scheme != "never")
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
        else:
            return self.contents
        side_files = {name: raw for name, raw in self.contents.items() if name in SIDE_FILES}
        return side_files | {WHOLE: tokenizer.to_str().encode()}

    def is_overruled_by_class(self) -> bool:
        """Whether transformers 5 would split text as GPT-2 does, against the tokenizer.json."""
        from tokenizers.pre_tokenizers import ByteLevel

        is_named = self.class_name in _BYTE_LEVEL_CLASSES
        return is_named and not isinstance(self.stored_tokenizer().pre_tokenizer, ByteLevel)

    def whole_tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` with all that the side files add."""
        from tokenizers import AddedToken, pre_tokenizers

        tokenizer = self.stored_tokenizer()
        is_byte_level = isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel)
        if is_byte_level and (WHOLE not in self.contents or self.class_name in _BYTE_LEVEL_CLASSES):
            tokenizer.pre_tokenizer.add_prefix_space = bool(self.config.get("add_prefix_space"))

        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        for entry in self._added_tokens:
            text = entry["content"]
            if text not in known:
                options = {name: bool(entry[name]) for name in _TOKEN_OPTIONS if name in entry}
                tokenizer.add_tokens([AddedToken(text, **options)])
                known.add(text)
            if tokenizer.token_to_id(text) != entry.get("id", tokenizer.token_to_id(text)):
                raise UserError(
                    f"the files of {self.origin} disagree: one gives {text} the id {entry['id']}, "
                    f"and the vocabulary {tokenizer.token_to_id(text)}. Save the tokenizer again"
                )
        return tokenizer

    def start_ids(self, tokenizer: Any) -> tuple[int, ...]:
        """The ids that transformers puts before a text, such as that of Llama's <s>."""
        if WHOLE not in self.contents:
            start = self.special_token("bos_token") or END_OF_TEXT
            number = tokenizer.token_to_id(start) if self.config.get("add_bos_token") else None
            return () if number is None else (number,)
        if tokenizer.post_processor is None:
            return ()
        # The post-processor shows what it adds when it is given an encoding of one made-up token.
        text = tokenizer.encode("", add_special_tokens=False)
        text.pad(1, pad_id=2**32 - 1)
        ids = tokenizer.post_process(text).ids
        return tuple(ids[: ids.index(2**32 - 1)])

    def for_export(
        self, end_of_text: str, context: int | None, in_one_file: bool = False
    ) -> dict[str, bytes]:
        """The files to export, with which transformers 4 and 5 give the same ids as we do."""
        tokenizer = self.whole_tokenizer()
        start = self.start_token(tokenizer.decode(self.start_ids(tokenizer), False))
        config: dict[str, Any] = {"eos_token": end_of_text, "bos_token": start}
        config |= self.named_tokens()
        if extra := self._extra_special_tokens():
            config["additional_special_tokens"] = [entry["content"] for entry in extra]
        if self.chat_templates:
            config["chat_template"] = as_stored(self.chat_templates)
        for key in ("padding_side", "truncation_side", "split_special_tokens"):
            if key in self.config:
                config[key] = self.config[key]
        if context is not None:
            config["model_max_length"] = context
        config |= {
            "clean_up_tokenization_spaces": False,
            # By default transformers 4 adds token_type_ids, which GPT-2 would embed as tokens.
            "model_input_names": ["input_ids", "attention_mask"],
        }

        if self.is_bare_pair and end_of_text == END_OF_TEXT and not in_one_file:
            config["tokenizer_class"] = "GPT2Tokenizer"
            pair = {name: self.contents[name] for name in (VOCAB, MERGES)}
            return pair | {CONFIG: json_bytes(config)}
        # This class follows tokenizer.json as it stands, where others rebuild it in their own way.
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        tokenizer.post_processor = starting_with(tokenizer, self.start_ids(tokenizer))
        steps = json.dumps(json.loads(tokenizer.to_str())["pre_tokenizer"])
        config["add_prefix_space"] = '"add_prefix_space": true' in steps
        return {WHOLE: tokenizer.to_str().encode(), CONFIG: json_bytes(config)}
