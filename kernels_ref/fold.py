"""Folding a norm's gain and shift into the linear layer that follows it.

(normed * gain + shift) @ weight.T + bias  =  normed @ folded_weight.T + folded_bias
folded_weight = weight * gain        folded_bias = bias + weight @ shift

The shift and the bias may each be None. If both are, so is the folded bias.
"""

from kernels_ref._support.blocks import Array, quietly, store

__all__ = ["fold_backward", "fold_forward"]


@quietly()
def fold_forward(
    folded_weight_FC: Array, folded_bias_F: Array | None,
    weight_FC: Array, bias_F: Array | None, gain_C: Array, shift_C: Array | None,
) -> None:  # fmt: skip
    """Overwrite the folded weight and bias."""
    folded_weight_FC[...] = weight_FC * gain_C
    if folded_bias_F is not None:
        folded_bias_F[...] = 0 if bias_F is None else bias_F
        if shift_C is not None:
            folded_bias_F += weight_FC @ shift_C


@quietly()
def fold_backward(
    dweight_FC: Array, dbias_F: Array | None, dgain_C: Array, dshift_C: Array | None,
    dfolded_weight_FC: Array, dfolded_bias_F: Array | None,
    weight_FC: Array, gain_C: Array, shift_C: Array | None, *, accumulate: bool,
) -> None:  # fmt: skip
    """Overwrite, or add to, the four gradients, given those of the folded weight and bias."""
    dweight = dfolded_weight_FC * gain_C
    if dfolded_bias_F is not None and dshift_C is not None and shift_C is not None:
        dweight += dfolded_bias_F[:, None] * shift_C
        store(dshift_C, dfolded_bias_F @ weight_FC, accumulate)
    if dbias_F is not None:
        store(dbias_F, dfolded_bias_F, accumulate)
    store(dweight_FC, dweight, accumulate)
    store(dgain_C, (dfolded_weight_FC * weight_FC).sum(0), accumulate)
