"""What all of llm.c's files start with: 256 int32 values, of which the first names the kind."""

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
    """The values at the start of a file, with 0 for those that it is too short to hold."""
    return list(np.frombuffer(start[:BYTES].ljust(BYTES, b"\0"), "<i4").tolist())


def magic_of(start: bytes) -> int:
    return int.from_bytes(start[:4], "little", signed=True)
