"""The awkward shapes at which each kernel must match its twin."""

import math

from tests.kernels_triton import cases

_HEADS = [
    dict(B=1, T=1, H=1, D=4),
    dict(B=2, T=37, H=3, D=24),
    dict(B=1, T=129, H=2, D=86),
    dict(B=1, T=256, H=2, D=64),
    dict(B=2, T=67, H=1, D=128),
    dict(B=2, T=37, H=2, D=24, G=3),
    dict(B=1, T=128, H=1, D=64, G=2),
]
_MASKED_HEADS = [
    dict(B=2, T=37, H=2, D=24, G=3, longest=9, dropout=0.3),
    dict(B=1, T=301, H=1, D=16, longest=140),
    dict(B=1, T=128, H=1, D=64, dropout=0.1),
    dict(B=1, T=128, H=1, D=64, G=2, longest=70),  # whole tiles, which descriptors can load
    dict(B=1, T=128, H=1, D=128, G=2, longest=70),
    dict(B=1, T=301, H=1, D=16, window=70),
    dict(B=2, T=37, H=1, D=24, window=1),
    dict(B=1, T=256, H=1, D=64, G=2, longest=200, window=33, dropout=0.1),
    dict(B=1, T=70, H=1, D=256, G=2, window=32),
    dict(B=1, T=37, H=1, D=160),
]
_TURNED_HEADS = [
    dict(B=2, T=37, H=2, D=24, G=3, R=12),
    dict(B=2, T=9, H=1, D=86, R=43, longest=4),
    dict(B=1, T=5, H=3, D=32, R=4),
]
_ROWS = [(1, 5), (37, 96), (19, 1023), (3, 2064)]
_GATED = [*(dict(N=N, F=F) for N, F in _ROWS), dict(N=5, F=64, scale=40.0)]
_GATED_BY_GELU = [dict(N=19, F=200, gelu=form) for form in ("tanh", "erf")]
_PRODUCTS = [dict(N=1, C=5, F=3), dict(N=131, C=40, F=264)]

SHAPES = {
    cases.attention_forward: [*_HEADS, *_MASKED_HEADS, dict(B=1, T=70, H=1, D=16, scale=4.0)],
    cases.attention_backward: [
        *_HEADS,
        *_MASKED_HEADS,
        dict(B=2, T=37, H=3, D=24, accumulate=True),
        dict(B=1, T=33, H=2, D=1, bias=False),
    ],
    cases.attention_decode: [
        dict(B=1, S=1, H=1, D=4, position=0),
        dict(B=2, S=300, H=3, D=86, position=257),
        dict(B=3, S=129, H=2, D=64, position=128),
        dict(B=2, S=140, H=2, D=24, G=3, position=131),
        dict(B=5, S=140, H=2, D=24, G=3, position=(131, 0, 7, 7, 139)),
        dict(B=4, S=300, H=1, D=256, G=2, position=(299, 0, 139, 140), window=140),
    ],
    cases.layernorm_forward: [
        *(dict(N=N, C=C) for N, C in _ROWS),
        dict(N=9, C=768, branch=False, mean=30.0),
        dict(N=21, C=100, B=3),
        dict(N=19, C=577, rms=True, bias=False, branch_bias=False),
        dict(N=5, C=96, rms=True, bias=False),
        dict(N=5, C=96, bias=False, branch_bias=False),
    ],
    cases.layernorm_backward: [
        *(dict(N=N, C=C) for N, C in _ROWS),
        dict(N=41, C=768, branch=False, accumulate=True),
        dict(N=131, C=33, add=False, accumulate=True),
        dict(N=19, C=577, rms=True, bias=False),
        dict(N=5, C=96, rms=True, bias=False, accumulate=True),
        dict(N=19, C=96, frozen=("dweight_C",)),
        dict(N=19, C=96, frozen=("dweight_C", "dbias_C")),
        dict(N=5, C=96, bias=False),
    ],
    cases.subtract_row: [dict(N=N, C=C) for N, C in _ROWS],
    cases.add_branch: [
        *(dict(N=N, C=C) for N, C in _ROWS),
        dict(N=9, C=40, bias=False),
        dict(N=21, C=300, B=3),
    ],
    cases.dropout_backward: [
        dict(B=1, T=1, C=5, bias=False),
        dict(B=3, T=37, C=300, accumulate=True),
    ],
    cases.bias_backward: [*(dict(N=N, C=C) for N, C in _ROWS), dict(N=601, C=40, accumulate=True)],
    cases.rotary: [
        dict(B=3, T=1, H=1, D=2),
        dict(B=2, T=7, H=24, D=86),
        dict(B=2, T=5, H=3, D=32, R=4, backward=True),
        dict(B=1, T=3, H=5, D=128, backward=True),
        dict(B=2, T=3, H=2, D=24, G=3),
        dict(B=2, T=9, H=2, D=24, longest=4),
    ],
    cases.rotate_heads: [dict(B=2, T=5, H=3, D=32, R=4, backward=True, longest=3)],
    cases.silu_times_forward: _GATED[1:3],
    cases.silu_times_backward: _GATED[1:3],
    cases.qk_norm_forward: [*_HEADS, *_TURNED_HEADS, dict(B=3, T=2, H=2, D=8, R=4)],
    cases.qk_norm_backward: [
        *_HEADS,
        *_TURNED_HEADS,
        dict(B=3, T=5, H=2, D=1, accumulate=True),
        dict(B=2, T=5, H=2, D=7, frozen=("dq_weight_D",)),
        dict(B=2, T=5, H=2, D=8, R=4, frozen=("dq_weight_D", "dk_weight_D")),
    ],
    cases.swiglu_forward: [*_GATED, *_GATED_BY_GELU],
    cases.swiglu_backward: [*_GATED, *_GATED_BY_GELU],
    cases.widen: [
        *(
            dict(N=N, C=C, bits=bits, F=F)
            for bits in (16, 8, 4)
            for N, C, F in ((1, 5, None), (19, 1023, None), (37, 96, 7))
        ),
        dict(N=19, C=200, bits=5, offsets=True),
        dict(N=37, C=96, bits=6, F=7, halves=2, offsets=True),
    ],
    cases.gelu_forward: [
        *(dict(N=N, F=F) for N, F in _ROWS),
        *(dict(N=5, F=64, scale=100.0, erf=erf) for erf in (False, True)),
        dict(N=9, F=40, bias=False),
        dict(N=19, F=200, erf=True),
    ],
    cases.gelu_backward: [
        *(dict(N=N, F=F) for N, F in _ROWS),
        dict(N=301, F=64, accumulate=True, scale=100.0),
        dict(N=9, F=40, bias=False),
        *(dict(N=19, F=200, scale=scale, erf=True) for scale in (2.0, 100.0)),
    ],
    cases.linear_forward: [
        *_PRODUCTS,
        dict(N=7, C=16, F=24, bias=False),
        dict(N=7, C=16, F=24, bias=False, scale=0.3),
        dict(N=7, C=16, F=24, scale=0.3),
        dict(N=7, C=16, F=4100, bias=False, widen=True),
    ],
    cases.linear_add: _PRODUCTS,
    cases.linear_backward_input: _PRODUCTS,
    cases.linear_backward_weight: [*_PRODUCTS, dict(N=7, C=16, F=24, accumulate=True)],
    cases.linear_gelu_forward: [*_PRODUCTS, dict(N=7, C=16, F=24, erf=True)],
    cases.linear_gelu_backward: [*_PRODUCTS, dict(N=7, C=16, F=24, accumulate=True, erf=True)],
    cases.cross_entropy: [
        dict(N=1, V=3),
        dict(N=7, V=257, padding=127),
        dict(N=6, V=1025, gradient=False, padding=2),
        dict(N=5, V=50257, padding=47, mean=-100.0),
        dict(N=5, V=100, padding=9000),
        dict(N=7, V=257, padding=127, weighted=True),
        dict(N=6, V=1025, gradient=False, weighted=True),
    ],
    cases.cross_entropy_backward: [
        dict(N=1, V=3),
        dict(N=7, V=2049),
        dict(N=5, V=50257, padding=47, mean=-100.0),
    ],
    cases.logit_statistics: [
        dict(N=1, V=3),
        dict(N=7, V=257, padding=127),
        dict(N=5, V=25129, padding=87, mean=-100.0),
    ],
    cases.split_cross_entropy: [
        dict(N=1, V=3, P=1),
        dict(N=7, V=129, P=3, padding=127),
        dict(N=6, V=1025, gradient=False),
        dict(N=7, V=129, weighted=True),
        dict(N=5, V=25129, padding=87, mean=-100.0),
    ],
    cases.linear_cross_entropy: [
        dict(N=1, C=5, V=3),
        dict(N=37, C=40, V=257, padding=127, accumulate=True),
        dict(N=9, C=40, V=257, weighted=True),
    ],
    cases.likeliest_tokens: [dict(N=1, V=1), dict(N=6, V=257, padding=127), dict(N=6, V=9001)],
    cases.draw_tokens: [
        dict(N=1, V=1),
        dict(N=9, V=257, padding=127, temperature=0),
        dict(N=9, V=257, padding=127, temperature=1e-38),
        dict(N=9, V=257, padding=127, top_k=1),
        dict(N=20, V=257, top_k=9),
        dict(N=20, V=1100, top_p=0.6),
        dict(N=6, V=9001, padding=87, mean=-100.0, top_k=500, top_p=0.9),
        dict(N=7, V=50257, padding=47),
    ],
    cases.embedding_forward: [
        dict(B=2, T=5, C=40, V=3, centred=True),
        dict(B=2, T=5, C=40, V=11, positions=False),
        dict(B=1, T=1, C=5, V=300),
        dict(B=3, T=13, C=257, V=11),
        dict(B=3, T=13, C=257, V=11, longest=5, dropout=0.3),
        dict(B=2, T=13, C=40, V=11, longest=5, context=5),  # a row of DPO's pairs
    ],
    cases.embedding_backward: [
        dict(B=2, T=5, C=40, V=11),
        dict(B=1, T=1, C=5, V=300),
        dict(B=3, T=13, C=257, V=50),
        dict(B=5, T=29, C=24, V=2),
        dict(B=3, T=250, C=8, V=1),
    ],
    cases.sum_squares: [dict(N=1, P=1), dict(N=5, P=7), dict(N=30011, P=3)],
    cases.total: [
        dict(N=1),
        dict(N=20011, accumulate=True),
        dict(N=1, count=2**30 - 1),
        dict(N=77, accumulate=True, count=13),
        dict(N=3, count=0),
    ],
    cases.plan_update: [
        {},
        dict(squares=1.0, step=100000),
        dict(max_norm=0.0, beta1=0.0),
        dict(squares=0.0),
        dict(squares=math.inf),
        dict(squares=math.nan, max_norm=0.0),
        dict(loss=math.nan),
    ],
    cases.adjust_loss_scale: [
        dict(scale=8, clean=1, applied=True),
        dict(scale=8, clean=2, applied=True),
        dict(scale=8, clean=2, applied=False),
        dict(scale=1, clean=0, applied=False),
        dict(scale=2**40, clean=0, applied=True, interval=1),
    ],
    cases.skip_outliers: [
        {},
        dict(limits=(3, 0)),
        dict(W=37, values=(9.0, -9.0), limits=(3, 0)),
        dict(seen=127),
        dict(values=(0.1, 3.3), flat=True),
        dict(values=(math.nan, math.inf), skipped=True),
    ],
    cases.lamb_moments: [dict(N=1, P=1), dict(N=30011), dict(N=5, P=8), dict(N=130, skipped=True)],
    cases.muon_direction: [dict(N=1), dict(N=130, skipped=True), dict(N=30011)],
    cases.normalize_matrices: [
        dict(K=1, R=1, C=1),
        dict(K=2, R=3, C=5, scale=0),
        dict(K=2, R=3, C=5, scale=0.01),
        dict(K=2, R=401, C=333),
        dict(K=3, R=70, C=67),
    ],
    cases.newton_schulz_step: [dict(K=1, R=1, C=1), dict(K=3, R=20, C=67), dict(K=2, R=67, C=20)],
    cases.muon_update: [dict(N=1), dict(N=130, skipped=True), dict(N=30011, rounded=False)],
    cases.lamb_update: [
        *(dict(N=70, norms=norms) for norms in ((0, 1), (1, 0), (1000, 1), (1, 1000))),
        dict(N=1, P=1),
        dict(N=30011, P=512, rounded=False),
        dict(N=130, skipped=True),
    ],
    cases.adamw_update: [
        dict(N=1, decayed=1),
        dict(N=70001, decayed=66003),
        dict(N=2049, decayed=0, rounded=False),
        dict(N=130, decayed=16, skipped=True),
    ],
}


def quick_shapes(builder):
    """A kernel's second shape, since the first is often a single element, and a packed one."""
    shapes = SHAPES[builder]
    return [shapes[:2][-1], *(shape for shape in shapes if shape.get("longest") == 9)]


def case_name(builder, shape):
    return "-".join([builder.__name__, *(f"{name}{value}" for name, value in shape.items())])
