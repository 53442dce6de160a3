"""The header of all llm.c's files: 256 int32 values, of which the first is a magic number."""

import numpy as np

BYTES = 1024
MODEL, DEBUG_STATE, TOKENIZER, EVALUATION = 20240326, 20240327, 20240328, 20240522
TOKENS_16, TOKENS_32 = 20240520, 20240801
KINDS = {
    MODEL: "model",
    DEBUG_STATE: "debug state",
    TOKENIZER: "tokenizer",
    TOKENS_16: "token shard",
    TOKENS_32: "token shard",
    EVALUATION: "evaluation file",
    20240527: "optimizer state",
}


def pack(magic: int, *values: int) -> bytes:
    return np.array([magic, *values], "<i4").tobytes().ljust(BYTES, b"\0")


def unpack(start: bytes) -> list[int]:
    """The header's values, padded with zeros if `start` is too short."""
    return list(np.frombuffer(start[:BYTES].ljust(BYTES, b"\0"), "<i4").tolist())


def magic_of(start: bytes) -> int:
    return int.from_bytes(start[:4], "little", signed=True)
