"""Muon: momentum, whose direction is made nearly orthogonal before it updates a matrix.

    m = beta * m + (1 - beta) * g                      `muon_direction`
    X = beta * m + (1 - beta) * g                      (Nesterov's look ahead)
    X = X / |X|                                        `normalize_matrices`
    X = a * X + (b * A + c * A @ A) @ X,  A = X @ X.T  `newton_schulz_step`, five times
    w = (1 - lr * weight_decay) * w - lr * scale * X   `muon_update`

The Newton-Schulz step keeps X's singular vectors, and takes each singular value s to
a * s + b * s^3 + c * s^5. Five steps bring all but the smallest values to between 0.7 and 1.2, so
the update is about as large in a rare direction as in a common one.

The first and the last function work element by element, so they also take a part of a matrix.
"""

import numpy as np

from kernels_ref._support.blocks import Array, over_matrices, over_rows


def muon_direction(
    direction_N: Array, m_N: Array, grads_N: Array, plan_3: Array, *, beta: float
) -> None:
    """Update the momentum in place, and overwrite `direction_N`, unless the plan skips."""
    if (grad_scale := plan_3[0].item()) == 0:
        return

    def block(part: slice) -> None:
        new = (1 - beta) * grad_scale * grads_N[part]
        m_N[part] = beta * m_N[part] + new
        direction_N[part] = beta * m_N[part] + new

    over_rows(block, m_N)


def normalize_matrices(out_KRC: Array, x_KRC: Array, *, eps: float) -> None:
    """Overwrite `out_KRC` with each of the K matrices over its Frobenius norm, or over `eps`."""
    for out_RC, x_RC in zip(out_KRC, x_KRC, strict=True):
        np.divide(x_RC, max(float(np.linalg.norm(x_RC)), eps), out=out_RC)


def newton_schulz_step(
    out_KRC: Array, x_KRC: Array, work_2KSS: Array, *, a: float, b: float, c: float
) -> None:
    """Overwrite `out_KRC` with a * X + (b * A + c * A @ A) @ X, where A = X @ X.T.

    A tall X gives the same result with A = X.T @ X on its other side. That way A is the smaller
    square, of side S = min(R, C). `work_2KSS` is overwritten with A and with the bracket.
    """
    is_wide = x_KRC.shape[1] <= x_KRC.shape[2]

    def some_matrices(some: slice) -> None:
        x, (gram, bracket) = x_KRC[some], work_2KSS[:, some]
        wide = x if is_wide else x.mT
        gram[...] = wide @ wide.mT
        bracket[...] = b * gram + c * (gram @ gram.mT)  # A is symmetric, which halves BLAS's work
        out_KRC[some] = a * x + (bracket @ x if is_wide else x @ bracket)

    over_matrices(some_matrices, x_KRC)


def muon_update(
    master_N: Array, rounded_N: Array | None, direction_N: Array, lr_1: Array, plan_3: Array,
    *, scale: float, weight_decay: float,
) -> None:  # fmt: skip
    """Update the weights in place, and overwrite `rounded_N` with them, unless the plan skips."""
    if plan_3[0].item() == 0:
        return
    lr = lr_1.item()

    def block(part: slice) -> None:
        w = master_N[part]
        w *= 1 - lr * weight_decay
        w -= lr * scale * direction_N[part]
        if rounded_N is not None:
            rounded_N[part] = w

    over_rows(block, master_N)
