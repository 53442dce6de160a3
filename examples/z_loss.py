"""A loss of your own: cross-entropy with a z-loss, which keeps the logits from drifting.

    python examples/z_loss.py

The softmax divides by Z, the sum of exp(logits). Cross-entropy does not care how large that is, but
16-bit numbers do. So PaLM added a small multiple of (log Z)^2 to its loss.
"""

from pydoc_data.topics import topics

import numpy as np

from gpt2.config import TrainConfig
from gpt2.trainer import Trainer

STRENGTH = 1e-2  # PaLM's 1e-4 would take far more steps to show


def with_z_loss(logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each target's loss, and the gradient of their sum by the logits."""
    log_z = np.logaddexp.reduce(logits, axis=1)
    at_target = np.arange(len(targets)), targets
    losses = log_z - logits[at_target] + STRENGTH * log_z**2

    # The gradient of log Z is the softmax.
    dlogits = np.exp(logits - log_z[:, None]) * (1 + 2 * STRENGTH * log_z[:, None])
    dlogits[at_target] -= 1
    return losses, dlogits


def main() -> None:
    config = TrainConfig(n_layer=2, n_embd=64, seq_len=64, batch_size=16, steps=300, lr=5e-3)
    ids = np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
    rows = np.lib.stride_tricks.sliding_window_view(ids, config.seq_len + 1)
    for name, loss in (("cross-entropy alone", None), ("with a z-loss", with_z_loss)):
        rng = np.random.default_rng(0)
        with Trainer(config) as trainer:
            for _ in range(config.steps):
                trainer.step(rows[rng.integers(len(rows), size=config.batch_size)], loss=loss)
            some = rows[::5000]
            log_z = np.logaddexp.reduce(trainer.logits(some[:, :-1]), axis=2).mean()
            print(f"{name}: cross-entropy {trainer.loss(some):.3f}, log Z {log_z:.2f}")


if __name__ == "__main__":
    main()
