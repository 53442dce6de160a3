"""Arguments for each kernel.

A builder gives NumPy arguments. float64 stands for the type under test, and float32 and int32 for
themselves. Overwritten outputs start as NaN and accumulated ones as noise, so that a missed store
or a lost `+=` shows.
"""

import numpy as np

import kernels_ref


class Draw:
    def __init__(self, seed, rounding):
        self.rng, self.round = np.random.default_rng(seed), rounding

    def narrow(self, *shape, scale=1.0, mean=0.0):
        return self.round(self.rng.normal(mean, scale, shape))

    def wide(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def ids(self, low, high, *shape):
        return self.rng.integers(low, high, shape, np.int32)

    def positions(self, B, T, longest):
        """Rows that are packed with documents of 1 to `longest` tokens."""
        rows = [np.concatenate(list(map(np.arange, self.ids(1, longest + 1, T)))) for _ in range(B)]
        return np.array([row[:T] for row in rows], np.int32)

    def dropout(self, rate, *shape):
        name = "seeds_B" if len(shape) == 1 else "seeds_BH"
        return {"dropout": rate, name: self.ids(-(2**31), 2**31, *shape)} if rate else {}

    def weights(self, is_wanted, N):
        """Of both signs, and 0 for the last row."""
        return {"weights_N": self.wide(N) * (np.arange(N) < N - 1)} if is_wanted else {}

    def sums(self, accumulate, *shape):
        return self.wide(*shape) if accumulate else blank(*shape, dtype=np.float32)


def blank(*shape, dtype=np.float64):
    return np.full(shape, np.nan, dtype)


def floats(*values):
    return np.array(values, np.float32)


def attention_forward(draw, B, T, H, D, scale=1.5, G=1, longest=None, dropout=0, window=None):
    return draw.dropout(dropout, B, H * G) | dict(
        window=window,
        positions_BT=draw.positions(B, T, longest) if longest else None,
        out_BTHD=blank(B, T, H * G, D),
        lse_BHT=blank(B, H * G, T, dtype=np.float32),
        qkv_BT3HD=draw.narrow(B, T, G + 2, H, D, scale=scale),
    )


def attention_backward(draw, B, T, H, D, accumulate=False, bias=True, G=1, **masks):
    saved = attention_forward(draw, B, T, H, D, scale=1.0, G=G, **masks)
    kernels_ref.attention_forward(**saved)
    return saved | dict(
        out_BTHD=draw.round(saved["out_BTHD"]),
        dqkv_BT3HD=blank(B, T, G + 2, H, D),
        dbias_3HD=draw.sums(accumulate, G + 2, H, D) if bias else None,
        dout_BTHD=draw.narrow(B, T, H * G, D),
        accumulate=accumulate,
    )


def attention_decode(draw, B, S, H, D, position, G=1, window=None):
    cache = draw.narrow(B, H, 2, S, D)
    for row, unwritten in enumerate(np.broadcast_to(position, B)):
        cache[row, :, :, unwritten:] = np.nan
    return dict(
        out_BHD=blank(B, H * G, D),
        cache_BH2SD=cache,
        window=window,
        qkv_B3HD=draw.narrow(B, G + 2, H, D),
        position_1=np.array(position, np.int32, ndmin=1),
    )


def layernorm_forward(
    draw, N, C, branch=True, mean=0.5, rms=False, bias=True, branch_bias=True, B=0
):
    added = dict(stream_NC=blank(N, C), branch_NC=draw.narrow(N, C))
    added["branch_bias_C"] = draw.narrow(C) if branch_bias else None
    added |= draw.dropout(0.3 if B else 0, B)
    return (added if branch else {}) | dict(
        out_NC=blank(N, C),
        mean_N=None if rms else blank(N, dtype=np.float32),
        rstd_N=blank(N, dtype=np.float32),
        residual_NC=draw.narrow(N, C, mean=mean),
        weight_C=draw.narrow(C),
        bias_C=draw.narrow(C) if bias else None,
        eps=1e-2,  # large enough to matter
    )


def layernorm_backward(
    draw,
    N,
    C,
    branch=True,
    add=True,
    accumulate=False,
    rms=False,
    bias=True,
    frozen=(),
):
    saved = layernorm_forward(draw, N, C, branch=False, rms=rms, bias=bias)
    kernels_ref.layernorm_forward(**saved)
    arguments = {name: saved[name] for name in ("mean_N", "rstd_N", "weight_C")} | dict(
        dstream_NC=draw.narrow(N, C) if add else blank(N, C),
        dweight_C=draw.sums(accumulate, C),
        dbias_C=draw.sums(accumulate, C) if bias else None,
        dout_NC=draw.narrow(N, C),
        stream_NC=saved["residual_NC"],
        add_to_stream=add,
        out_NC=blank(N, C) if branch else None,
        bias_C=saved["bias_C"] if branch else None,
        accumulate=accumulate,
    )
    return arguments | dict.fromkeys(frozen)


def subtract_row(draw, N, C):
    """The common part is so large that rounding before the subtraction would show."""
    row = 100 * draw.wide(C)
    return dict(out_NC=blank(N, C), x_NC=draw.wide(N, C) + row, row_C=row)


def widen(draw, N, C, bits, F=None, halves=1, offsets=False):
    """With `F`, the matrix has that many rows, of which some are looked up."""
    groups, rows = -(-C // 32), F or N
    words = draw.ids(-(2**31), 2**31, rows, groups * bits)
    if bits == 16:
        words = (draw.wide(rows, groups * 32).view(np.uint32) >> 16).astype("u2").view(np.int32)
    return dict(
        out_NC=blank(N, C),
        words_FW=words,
        scales_FP=None if bits == 16 else draw.wide(rows, groups * halves),
        offsets_FP=draw.wide(rows, groups * halves) if offsets else None,
        bits=bits,
        rows_N=draw.ids(-1, F + 1, N) if F else None,
        mean_row_C=draw.wide(C) if F else None,
    )


def dropout_backward(draw, B, T, C, bias=True, accumulate=False):
    return draw.dropout(0.3, B) | dict(
        dbranch_NC=blank(B * T, C),
        dbias_C=draw.sums(accumulate, C) if bias else None,
        dstream_NC=draw.narrow(B * T, C),
        accumulate=accumulate,
    )


def add_branch(draw, N, C, bias=True, B=0):
    inputs = dict(residual_NC=draw.narrow(N, C), branch_NC=draw.narrow(N, C))
    inputs |= draw.dropout(0.3 if B else 0, B)
    return inputs | dict(stream_NC=blank(N, C), bias_C=draw.narrow(C) if bias else None)


def bias_backward(draw, N, C, accumulate=False):
    return dict(dbias_C=draw.sums(accumulate, C), dout_NC=draw.narrow(N, C), accumulate=accumulate)


def rotary(draw, B, T, H, D, R=None, backward=False, G=1, longest=None):
    angles_SR = 3 * draw.wide(T + 5, R or D // 2)
    return dict(
        qkv_BT3HD=draw.narrow(B, T, G + 2, H, D),
        turns_2SR=np.stack([np.cos(angles_SR), np.sin(angles_SR)]),
        backward=backward,
        positions_BT=draw.positions(B, T, longest) if longest else None,
    )


def rotate_heads(draw, **shape):
    packed = rotary(draw, **shape)
    return dict(x_BTHD=packed.pop("qkv_BT3HD")[:, :, 0].copy(), **packed)


def silu_times_forward(draw, N, F):
    return dict(out_NF=blank(N, F), gate_NF=draw.narrow(N, F, scale=2), up_NF=draw.narrow(N, F))


def silu_times_backward(draw, N, F):
    inputs = {name: draw.narrow(N, F, scale=2) for name in ("dout_NF", "gate_NF", "up_NF")}
    return inputs | dict(dgate_NF=blank(N, F), dup_NF=blank(N, F))


def gelu_forward(draw, N, F, scale=2.0, erf=False, bias=True):
    return dict(
        out_NF=blank(N, F),
        x_NF=draw.narrow(N, F, scale=scale),
        bias_F=draw.narrow(F) if bias else None,
        erf=erf,
    )


def gelu_backward(draw, N, F, accumulate=False, scale=2.0, erf=False, bias=True):
    return dict(
        erf=erf,
        grad_NF=draw.narrow(N, F),
        dbias_F=draw.sums(accumulate, F) if bias else None,
        x_NF=draw.narrow(N, F, scale=scale),
        bias_F=draw.narrow(F) if bias else None,
        accumulate=accumulate,
    )


def swiglu_forward(draw, N, F, scale=2.0, gelu=None):
    return dict(gelu=gelu, out_NF=blank(N, F), x_N2F=draw.narrow(N, 2, F, scale=scale))


def swiglu_backward(draw, N, F, scale=2.0, gelu=None):
    x = draw.narrow(N, 2, F, scale=scale)
    return dict(dx_N2F=blank(N, 2, F), dout_NF=draw.narrow(N, F), x_N2F=x, gelu=gelu)


def _qk_norm_inputs(draw, B, T, H, D, G, R=None, longest=None):
    inputs = dict(q_weight_D=draw.narrow(D), k_weight_D=draw.narrow(D), eps=0.1)
    inputs["qkv_BT3HD"] = draw.narrow(B, T, G + 2, H, D, mean=0.5)
    if R:
        turning = rotary(draw, B, T, H, D, R, longest=longest)
        inputs |= {name: turning[name] for name in ("turns_2SR", "positions_BT")}
    return inputs


def qk_norm_forward(draw, B, T, H, D, G=1, **turning):
    return _qk_norm_inputs(draw, B, T, H, D, G, **turning) | dict(
        out_BT3HD=blank(B, T, G + 2, H, D),
    )


def qk_norm_backward(draw, B, T, H, D, G=1, accumulate=False, frozen=(), **turning):
    arguments = _qk_norm_inputs(draw, B, T, H, D, G, **turning) | dict(
        dqkv_BT3HD=draw.narrow(B, T, G + 2, H, D),
        dq_weight_D=draw.sums(accumulate, D),
        dk_weight_D=draw.sums(accumulate, D),
        accumulate=accumulate,
    )
    return arguments | dict.fromkeys(frozen)


def linear_forward(draw, N, C, F, bias=True, widen=False, **scale):
    return scale | dict(
        out_NF=blank(N, F, dtype=np.float32 if widen else np.float64),
        x_NC=draw.narrow(N, C),
        weight_FC=draw.narrow(F, C, scale=C**-0.5),
        bias_F=draw.narrow(F) if bias else None,
    )


def linear_add(draw, N, C, F):
    inputs = dict(x_NC=draw.narrow(N, C), weight_FC=draw.narrow(F, C, scale=C**-0.5))
    return inputs | dict(out_NF=draw.narrow(N, F))


def linear_backward_input(draw, N, C, F):
    return dict(dx_NC=blank(N, C), dout_NF=draw.narrow(N, F), weight_FC=draw.narrow(F, C))


def linear_backward_weight(draw, N, C, F, accumulate=False):
    return dict(
        dweight_FC=draw.sums(accumulate, F, C),
        dout_NF=draw.narrow(N, F),
        x_NC=draw.narrow(N, C),
        accumulate=accumulate,
    )


def linear_gelu_forward(draw, N, C, F, erf=False):
    return linear_forward(draw, N, C, F) | dict(pre_NF=blank(N, F), erf=erf)


def linear_gelu_backward(draw, N, C, F, accumulate=False, erf=False):
    return dict(
        erf=erf,
        dpre_NF=blank(N, F),
        dbias_F=draw.sums(accumulate, F),
        dnext_NC=draw.narrow(N, C),
        next_weight_CF=draw.narrow(C, F, scale=C**-0.5),
        pre_NF=draw.narrow(N, F),
        bias_F=draw.narrow(F),
        accumulate=accumulate,
    )


def cross_entropy(draw, N, V, padding=0, gradient=True, mean=0.0, weighted=False):
    logits = draw.narrow(N, V + padding, scale=4.0, mean=mean)
    logits[:, V:] = np.nan
    targets = draw.ids(0, V, N)
    targets[1:4] = [-1, V - 1, V][: N - 1]  # ignored, the last column, and ignored again
    return draw.weights(weighted, N) | dict(
        losses_N=blank(N, dtype=np.float32),
        logits_NV=logits,
        targets_N=targets,
        vocab_size=V,
        loss_scale_1=floats(8.0) if gradient else None,
        scale=0.3,
    )


def cross_entropy_backward(draw, N, V, padding=0, mean=0.0):
    whole = cross_entropy(draw, N, V, padding, mean=mean)
    inputs = {name: whole[name] for name in ("logits_NV", "targets_N", "vocab_size")}
    return inputs | dict(dlogits_NV=blank(N, V + padding), dlosses_N=draw.wide(N))


def logit_statistics(draw, N, V, padding=0, mean=0.0):
    whole = cross_entropy(draw, N, V, padding, mean=mean)
    inputs = {name: whole[name] for name in ("logits_NV", "targets_N", "vocab_size")}
    return inputs | dict(statistics_N3=blank(N, 3, dtype=np.float32))


def split_cross_entropy(draw, N, V, P=2, padding=0, gradient=True, mean=0.0, weighted=False):
    """These logits are the last part. Of the targets outside it, -1 lies in the part before."""
    last = cross_entropy(draw, N, V, padding, gradient, mean, weighted)
    statistics_PN3 = blank(P, N, 3, dtype=np.float32)
    for part, statistics_N3 in enumerate(statistics_PN3[::-1]):
        logits_NV = draw.narrow(N, V, scale=4.0, mean=mean) if part else last["logits_NV"]
        targets_N = last["targets_N"] + part * V
        kernels_ref.logit_statistics(statistics_N3, logits_NV, targets_N, vocab_size=V)
    return last | dict(statistics_PN3=statistics_PN3)


def linear_cross_entropy(draw, N, C, V, padding=0, accumulate=False, lost=None, weighted=False):
    """`lost` makes the first row so large that its target's logit lies about that far behind."""
    x, weight = draw.narrow(N, C), draw.narrow(V + padding, C, scale=C**-0.5)
    targets = cross_entropy(draw, N, V)["targets_N"]
    if lost:
        logits = weight[:V] @ x[0]
        targets[0], x[0] = logits.argmin(), draw.round(x[0] * lost / np.ptp(logits))
    return draw.weights(weighted, N) | dict(
        losses_N=blank(N, dtype=np.float32),
        dx_NC=blank(N, C),
        dweight_VC=draw.sums(accumulate, V + padding, C),
        work_NV=blank(N, V + padding),
        x_NC=x,
        weight_VC=weight,
        targets_N=targets,
        loss_scale_1=floats(8.0),
        vocab_size=V,
        accumulate=accumulate,
    )


def likeliest_tokens(draw, N, V, padding=0, mean=0.0):
    """After the first row come one with a tie, and three that are not finite."""
    logits = draw.narrow(N, V + padding, scale=4.0, mean=mean)
    logits[:, V:] = np.nan
    logits[1:2, [V // 2, V - 1]] = draw.round(np.array([mean + 20.0]))
    for row, value in zip(logits[2:], (np.nan, np.inf, -np.inf), strict=False):
        row[V // 3] = value
    return dict(tokens_N=np.full(N, -7, np.int32), logits_NV=logits, vocab_size=V)


def draw_tokens(draw, N, V, padding=0, mean=0.0, temperature=3.0, top_k=0, top_p=1.0):
    uniforms = 1 - draw.rng.random(N, np.float32)
    inputs = dict(uniforms_N=uniforms, settings_3=floats(temperature, top_k, top_p))
    return likeliest_tokens(draw, N, V, padding, mean) | inputs


def embedding_forward(
    draw, B, T, C, V, positions=True, centred=False, longest=None, dropout=0, context=0
):
    return draw.dropout(dropout, B) | dict(
        positions_BT=draw.positions(B, T, longest) if longest else None,
        mean_row_C=draw.wide(C) if centred else None,
        out_NC=blank(B * T, C),
        tokens_BT=draw.ids(-1, V + 1, B, T),
        wte_VC=draw.narrow(V, C),
        wpe_SC=draw.narrow(context or T + 5, C) if positions else None,
    )


def embedding_backward(draw, B, T, C, V):
    return dict(
        dwte_VC=draw.wide(V, C),
        dout_NC=draw.narrow(B * T, C),
        tokens_BT=draw.ids(-1, V + 1, B, T),
    )


def sum_squares(draw, N, P):
    return dict(partials_P=blank(P, dtype=np.float32), x_N=draw.wide(N))


def total(draw, N, accumulate=False, count=None):
    return dict(
        out_1=draw.sums(accumulate, 1),
        x_N=draw.wide(N) + 2,
        scale=0.7,
        accumulate=accumulate,
        count_1=None if count is None else np.array([count], np.int32),
    )


def plan_update(draw, squares=400.0, loss=3.0, step=0, max_norm=1.0, beta1=0.9):
    return dict(
        plan_3=blank(3, dtype=np.float32),
        grad_norm_1=blank(1, dtype=np.float32),
        step_1=np.array([step], np.int32),
        squares_1=floats(squares),
        loss_1=floats(loss),
        loss_scale_1=floats(4.0),
        max_norm=max_norm,
        beta1=beta1,
        beta2=0.999,
    )


def adjust_loss_scale(draw, scale, clean, applied, interval=3):
    return dict(
        loss_scale_1=floats(scale),
        clean_steps_1=np.array([clean], np.int32),
        plan_3=floats(0.25 * applied, 0.1, 0.1),
        interval=interval,
    )


def skip_outliers(
    draw, W=128, seen=200, values=(0.5, 9.0), limits=(3, 3), skipped=False, flat=False
):
    return dict(
        plan_3=floats(0.0 if skipped else 0.6, 0.4, 0.2),
        scores_2=blank(2, dtype=np.float32),
        window_2W=np.repeat(floats(*values)[:, None], W, 1) if flat else draw.wide(2, W),
        seen_1=np.array([seen], np.int32),
        values_2=floats(*values),
        loss_limit=limits[0],
        norm_limit=limits[1],
    )


def adamw_update(draw, N, decayed, rounded=True, skipped=False):
    return dict(
        master_N=draw.wide(N),
        rounded_N=blank(N) if rounded else None,
        m_N=draw.wide(N),
        v_N=np.square(draw.wide(N)),
        grads_N=draw.wide(N) * (np.nan if skipped else 1),
        lr_1=floats(0.3),
        plan_3=floats(0.0 if skipped else 0.6, 0.4, 0.2),
        decayed=decayed,
        beta1=0.8,
        beta2=0.9,
        eps=0.05,
        weight_decay=0.5,
    )


def lamb_moments(draw, N, P=3, skipped=False):
    adam = adamw_update(draw, N, N, skipped=skipped)
    others = ("rounded_N", "lr_1", "decayed")
    inputs = {name: value for name, value in adam.items() if name not in others}
    return inputs | dict(squares_2P=blank(2, P, dtype=np.float32))


def lamb_update(draw, N, P=3, norms=(1, 1), rounded=True, skipped=False):
    adam = adamw_update(draw, N, N, rounded, skipped)
    others = ("grads_N", "decayed", "beta1", "beta2")
    inputs = {name: value for name, value in adam.items() if name not in others}
    return inputs | dict(squares_2P=np.square((2 + draw.wide(2, P)) * floats(*norms)[:, None]))


def muon_direction(draw, N, skipped=False):
    adam = adamw_update(draw, N, N, skipped=skipped)
    inputs = {name: adam[name] for name in ("m_N", "grads_N", "plan_3")}
    return inputs | dict(direction_N=blank(N), beta=0.8)


def normalize_matrices(draw, K, R, C, scale=1.0):
    x = draw.round(draw.narrow(K, R, C) * scale * np.arange(1, K + 1)[:, None, None])
    return dict(out_KRC=blank(K, R, C), x_KRC=x, eps=0.5)


def newton_schulz_step(draw, K, R, C):
    return dict(
        out_KRC=blank(K, R, C),
        x_KRC=draw.narrow(K, R, C, scale=0.3 / max(R, C) ** 0.5),
        work_2KSS=blank(2, K, min(R, C), min(R, C)),
        a=3.4445,
        b=-4.775,
        c=2.0315,
    )


def muon_update(draw, N, rounded=True, skipped=False):
    adam = adamw_update(draw, N, N, rounded, skipped)
    kept = ("master_N", "rounded_N", "lr_1", "plan_3", "weight_decay")
    return {name: adam[name] for name in kept} | dict(direction_N=draw.narrow(N), scale=1.7)
