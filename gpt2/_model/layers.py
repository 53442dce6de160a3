"""The model's layers. Each declares its parameters, and has a forward with its backward below.

There is no autograd. A backward is its forward read from the bottom up: it is given the gradient of
the layer's output, stores the gradients of its parameters, and passes on that of its input. With
`accumulate`, the parameters' gradients are added to those of earlier micro-batches.

Kernels write into their first arguments. A name ends in its array's shape: B rows of T tokens,
N = B * T, C channels, H heads of size D, F the MLP's width, V the vocabulary. A digit is that very
size: `start_1` is an array of one number on the device. `dx` is the gradient of `x`.

Layers get their arrays from `buffers.py`. An activation is one that backward reads; "costly" or
"cheap" says what computing it again would take. Scratch of one name is one array, in which each
value is dead before the next is written.

Under tensor parallelism each rank has some of the heads, of the MLP's width and of the vocabulary,
and `ranks.sum` adds up their results. On one device it does nothing.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.choice import Backend
from gpt2._backend.interface import Array, Kernels
from gpt2._model.architecture import ModelConfig
from gpt2._model.buffers import Buffers
from gpt2._model.parameters import Parameter, Parameters
from gpt2._model.spec import Spec, initial_std
from gpt2._parallel.group import Group


class Cache(Protocol):
    """The keys and values of earlier tokens, while the model writes text. See `decoder.py`."""

    @property
    def window(self) -> int:
        """How many positions it has room for."""

    @property
    def start_1(self) -> Array | None:
        """The position of the batch's first token, on the device. None means 0."""

    def attend(self, name: str, out_BTHD: Array, lse_BHT: Array, qkv_BT3HD: Array) -> None:
        """Attend to the new tokens and the earlier ones, and store the new keys and values."""


@dataclass(frozen=True)
class LayerSetup:
    """What every layer is built from."""

    config: ModelConfig
    backend: Backend
    parameters: Parameters
    buffers: Buffers
    ranks: Group  # those that share each layer under tensor parallelism
    B: int
    T: int
    cache: Cache | None = None

    @property
    def N(self) -> int:
        return self.B * self.T


class Linear:
    """out = x @ weight.T + bias

    Its backward is in three parts, because other layers fuse some of them into their own kernels.
    """

    @staticmethod
    def declare_expanding(
        name: str, outputs: int, config: ModelConfig, has_bias: bool,
        stacked: int = 1, first_matrix_parts: int = 1,
    ) -> list[Spec]:  # fmt: skip
        """A layer that reads the residual stream. Tensor-parallel ranks divide its outputs."""
        weight = Spec(
            f"{name}.weight", (outputs, config.n_embd), std=initial_std(config, config.init),
            axis=0, stacked=stacked, first_matrix_parts=first_matrix_parts,
        )  # fmt: skip
        bias = Spec(f"{name}.bias", (outputs,), axis=0, stacked=stacked)
        return [weight, bias] if has_bias else [weight]

    @staticmethod
    def declare_projection(
        name: str, inputs: int, config: ModelConfig, has_bias: bool
    ) -> list[Spec]:
        """A layer that writes to the residual stream. Tensor-parallel ranks divide its inputs."""
        C, std = config.n_embd, initial_std(config, config.output_init)
        weight = Spec(f"{name}.weight", (C, inputs), std=std, axis=1)
        return [weight, Spec(f"{name}.bias", (C,))] if has_bias else [weight]

    def __init__(self, name: str, setup: LayerSetup) -> None:
        self.kernels = setup.backend.kernels
        self.weight = setup.parameters[f"{name}.weight"]
        self.bias = setup.parameters.get(f"{name}.bias")

    def forward(self, out: Array, x: Array, *, add_bias: bool = True) -> None:
        bias = self.bias.value if add_bias and self.bias is not None else None
        self.kernels.linear_forward(out, x, self.weight.value, bias)

    def backward_input(self, dx: Array, dout: Array) -> None:
        """dx = dout @ weight"""
        self.kernels.linear_backward_input(dx, dout, self.weight.value)

    def backward_weight(self, dout: Array, x: Array, accumulate: bool) -> None:
        """dweight = dout.T @ x"""
        self.kernels.linear_backward_weight(self.weight.grad, dout, x, accumulate=accumulate)

    def backward_bias(self, dout: Array, accumulate: bool) -> None:
        """dbias = the sum of the rows of dout"""
        if self.bias is not None:
            self.kernels.bias_backward(self.bias.grad, dout, accumulate=accumulate)


def value_of(parameter: Parameter | None) -> Array | None:
    return None if parameter is None else parameter.value


def grad_of(parameter: Parameter | None) -> Array | None:
    return None if parameter is None else parameter.grad


@dataclass(frozen=True)
class Stream:
    """The residual stream, with an addition still to be made: residual + branch + bias.

    Where nanoGPT writes `x = x + attention(norm(x))`, we leave the `+`, and the bias of the last
    linear layer, to the next norm. That norm must read every element anyway, so the addition costs
    no pass over memory. In backward the same norm computes that bias's gradient.
    """

    residual_NC: Array
    branch_NC: Array | None = None  # None if there is nothing to add
    bias: Parameter | None = None

    def add_into(self, out_NC: Array, kernels: Kernels) -> None:
        """Make the addition now, where no norm follows to make it."""
        kernels.add_branch(out_NC, self.residual_NC, self.branch_NC, value_of(self.bias))


class Embedding:
    """Each token's vector, plus that of its position unless positions are rotary."""

    @staticmethod
    def declare_tokens(name: str, config: ModelConfig) -> list[Spec]:
        """A matrix with a row for each token. Tensor-parallel ranks divide the vocabulary."""
        shape, std = (config.vocab_size, config.n_embd), initial_std(config, config.init)
        if name == "wte" and config.embedding_std is not None:
            std = config.embedding_std
        is_head = config.tied_head or name == "lm_head"
        return [Spec(f"{name}.weight", shape, std=std, axis=0, by_token=True, is_head=is_head)]

    @staticmethod
    def declare_positions(name: str, config: ModelConfig) -> list[Spec]:
        shape, std = (config.context, config.n_embd), initial_std(config, config.init)
        return [Spec(f"{name}.weight", shape, std=std)]

    def __init__(self, setup: LayerSetup) -> None:
        self.kernels, self.ranks = setup.backend.kernels, setup.ranks
        self.wte = setup.parameters["wte.weight"]
        self.wpe = setup.parameters.get("wpe.weight")
        self.own_ids = own_token_ids(setup.config, setup.ranks)
        self.start_1 = None if setup.cache is None else setup.cache.start_1
        self.tokens_BT = setup.buffers.token_ids(setup.B, setup.T)

    def set_tokens(self, tokens_BT: NDArray[Any]) -> None:
        """Upload the ids. Another rank's id becomes negative here, and so embeds as zeros."""
        own_BT = tokens_BT - np.int64(self.own_ids.start)
        own_BT[tokens_BT >= self.own_ids.stop] = -1
        self.kernels.upload(self.tokens_BT, own_BT.astype(np.int32))

    def forward(self, out_NC: Array) -> Stream:
        wpe_SC = value_of(self.wpe) if self.ranks.rank == 0 else None  # the sum must hold it once
        self.kernels.embedding_forward(
            out_NC, self.tokens_BT, self.wte.value, wpe_SC, self.start_1,
            mean_row_C=self.wte.mean_row,
        )  # fmt: skip
        self.ranks.sum(out_NC)
        return Stream(out_NC)

    def backward(self, dout_NC: Array, accumulate: bool, *, shared_with_head: bool) -> None:
        """The kernel always adds to wte's gradient, where a tied head has already put its part."""
        if not accumulate and not shared_with_head:
            self.kernels.clear(self.wte.grad)
        self.kernels.embedding_backward(
            self.wte.grad, grad_of(self.wpe), dout_NC, self.tokens_BT, accumulate=accumulate
        )


class Norm:
    """Makes the stream's pending addition into `stream_NC`, and normalises that.

    RMSNorm is layer norm without the mean and the bias, and the same kernels compute it.
    """

    @staticmethod
    def declare(name: str, config: ModelConfig) -> list[Spec]:
        specs = [Spec(f"{name}.weight", (config.n_embd,), mean=1.0)]
        if config.norm == "layernorm" and config.biases != "none":
            specs.append(Spec(f"{name}.bias", (config.n_embd,)))
        return specs

    def __init__(self, name: str, setup: LayerSetup, stream_NC: Array) -> None:
        self.kernels, self.eps = setup.backend.kernels, setup.config.norm_eps
        self.weight = setup.parameters[f"{name}.weight"]
        self.bias = setup.parameters.get(f"{name}.bias")
        buffers, role = setup.buffers, name.rpartition(".")[2]  # ln_1, ln_2 or ln_f
        self.stream_NC = stream_NC
        self.mean_N = None
        if setup.config.norm == "layernorm":
            self.mean_N = buffers.activation(f"{role} mean", "costly", setup.N, float32=True)
        self.rstd_N = buffers.activation(f"{role} rstd", "costly", setup.N, float32=True)
        # No norm keeps its output: backward writes it again, at almost no cost.
        self.out_NC = buffers.scratch("normed", *stream_NC.shape)

    def forward(self, stream: Stream) -> Array:
        """If the stream has no branch to add, its `residual_NC` must be our `stream_NC`."""
        sum_NC = None if stream.branch_NC is None else self.stream_NC
        self.kernels.layernorm_forward(
            self.out_NC, self.mean_N, self.rstd_N,
            stream.residual_NC, self.weight.value, value_of(self.bias), eps=self.eps,
            stream_NC=sum_NC, branch_NC=stream.branch_NC, branch_bias_C=value_of(stream.bias),
        )  # fmt: skip
        return self.out_NC

    def backward(
        self, dstream_NC: Array, dout_NC: Array, added_bias: Parameter | None, accumulate: bool,
        *, add_to_stream: bool = True,
    ) -> None:  # fmt: skip
        """Add the input's gradient to `dstream_NC`, and write `out_NC` again.

        `added_bias` is the bias that forward added to the stream. It gets its gradient here.
        """
        self.kernels.layernorm_backward(
            dstream_NC, self.weight.grad, grad_of(self.bias), grad_of(added_bias),
            dout_NC, self.stream_NC, self.mean_N, self.rstd_N, self.weight.value,
            add_to_stream=add_to_stream, accumulate=accumulate,
            out_NC=self.out_NC, bias_C=value_of(self.bias),
        )  # fmt: skip


class QKNorm:
    """RMSNorm over each head's query and key, which keeps attention's scores from blowing up."""

    @staticmethod
    def declare(name: str, config: ModelConfig) -> list[Spec]:
        D = config.head_dim
        return [Spec(f"{name}.{part}_norm.weight", (D,), mean=1.0) for part in ("q", "k")]

    def __init__(self, name: str, setup: LayerSetup) -> None:
        self.kernels, self.ranks = setup.backend.kernels, setup.ranks
        self.eps = setup.config.norm_eps
        self.q_weight = setup.parameters[f"{name}.q_norm.weight"]
        self.k_weight = setup.parameters[f"{name}.k_norm.weight"]

    def forward(self, out_BT3HD: Array, qkv_BT3HD: Array) -> None:
        self.kernels.qk_norm_forward(
            out_BT3HD, qkv_BT3HD, self.q_weight.value, self.k_weight.value, eps=self.eps
        )

    def backward(self, dqkv_BT3HD: Array, qkv_BT3HD: Array, accumulate: bool) -> None:
        """Turn the output's gradient into the input's, in place."""
        # All heads share the weights, so the ranks add up their gradients. Each rank has that sum
        # for the earlier micro-batches, and only one may bring it into the next.
        self.kernels.qk_norm_backward(
            dqkv_BT3HD, self.q_weight.grad, self.k_weight.grad,
            qkv_BT3HD, self.q_weight.value, self.k_weight.value,
            eps=self.eps, accumulate=accumulate and self.ranks.rank == 0,
        )  # fmt: skip
        self.ranks.sum(self.q_weight.grad)
        self.ranks.sum(self.k_weight.grad)


class Attention:
    """stream + projection(causal self-attention(qkv(norm(stream))))

    In grouped-query attention G heads of queries share each head of keys and values. The 3 of
    `qkv_BT3HD` then grows to G + 2: it has G sets of queries, the keys and the values, each with H
    heads. Query [g, h] meets key [h], and its result is head h * G + g of `attended_BTHD`.
    """

    @staticmethod
    def declare(name: str, config: ModelConfig) -> list[Spec]:
        G, H, D = config.queries_per_key, config.kv_heads, config.head_dim
        qkv = Linear.declare_expanding(
            f"{name}.c_attn", (G + 2) * H * D, config, config.has_qkv_bias,
            stacked=G + 2, first_matrix_parts=G,
        )  # fmt: skip
        projection = Linear.declare_projection(
            f"{name}.c_proj", G * H * D, config, config.has_projection_bias
        )
        return qkv + projection + (QKNorm.declare(name, config) if config.qk_norm else [])

    def __init__(self, name: str, setup: LayerSetup, norm: Norm) -> None:
        config, buffers = setup.config, setup.buffers
        self.name, self.cache = name, setup.cache
        self.kernels, self.ranks = setup.backend.kernels, setup.ranks
        self.norm = norm
        self.qkv = Linear(f"{name}.c_attn", setup)
        self.qk_norm = QKNorm(name, setup) if config.qk_norm else None
        self.projection = Linear(f"{name}.c_proj", setup)

        B, T, N, C = setup.B, setup.T, setup.N, config.n_embd
        G, H, D = config.queries_per_key, config.kv_heads // self.ranks.size, config.head_dim
        # `raw` is the linear layer's output, and `qkv` what attention reads. Rotation works in
        # place, so the two are one array unless a norm lies between, whose backward needs `raw`.
        self.raw_BT3HD = self.qkv_BT3HD = buffers.activation("qkv", "costly", B, T, G + 2, H, D)
        if config.qk_norm:
            self.qkv_BT3HD = buffers.activation("normed qkv", "cheap", B, T, G + 2, H, D)
        self.attended_BTHD = buffers.activation("attended", "costly", B, T, H * G, D)
        # Flash attention never stores its T x T scores, only the log-sum-exp of each row of them.
        self.lse_BHT = buffers.activation("lse", "costly", B, H * G, T, float32=True)
        self.branch_NC = buffers.scratch("branch", N, C)
        self.dattended_BTHD = buffers.backward_scratch("branch", B, T, H * G, D)
        self.dqkv_BT3HD = buffers.backward_scratch("dhidden", B, T, G + 2, H, D)
        self.dnormed_NC = buffers.backward_scratch("branch", N, C)
        self.cos_sin_2SR = rotary_table(setup) if config.rotary_pairs else None

    def forward(self, stream: Stream, *, need_output: bool = True) -> Stream:
        """Without `need_output`, it stops once it has computed all that backward reads."""
        normed_NC = self.norm.forward(stream)
        self.qkv.forward(_by_token(self.raw_BT3HD), normed_NC)
        self._norm_and_rotate()
        if self.cache is None:
            self.kernels.attention_forward(self.attended_BTHD, self.lse_BHT, self.qkv_BT3HD)
        else:
            self.cache.attend(self.name, self.attended_BTHD, self.lse_BHT, self.qkv_BT3HD)
        if not need_output:
            return stream
        self.projection.forward(self.branch_NC, _by_token(self.attended_BTHD), add_bias=False)
        self.ranks.sum(self.branch_NC)
        return Stream(self.norm.stream_NC, self.branch_NC, self.projection.bias)

    def _norm_and_rotate(self) -> None:
        if self.qk_norm is not None:
            self.qk_norm.forward(self.qkv_BT3HD, self.raw_BT3HD)
        if self.cos_sin_2SR is not None:
            start_1 = None if self.cache is None else self.cache.start_1
            self.kernels.rotary(self.qkv_BT3HD, self.cos_sin_2SR, start_1)

    def backward(
        self, dstream_NC: Array, dbranch_NC: Array, added_bias: Parameter | None, accumulate: bool
    ) -> None:
        """Add to `dstream_NC` the gradient that reaches the stream through this branch."""
        dqkv_N3C = _by_token(self.dqkv_BT3HD)
        self.projection.backward_weight(dbranch_NC, _by_token(self.attended_BTHD), accumulate)
        self.projection.backward_input(_by_token(self.dattended_BTHD), dbranch_NC)

        # The attention kernel also sums up the QKV bias's gradient, if nothing lies between them.
        dbias_3HD = None
        if self.qkv.bias is not None and self.cos_sin_2SR is None and self.qk_norm is None:
            dbias_3HD = self.qkv.bias.grad.reshape(self.qkv_BT3HD.shape[2:])
        self.kernels.attention_backward(
            self.dqkv_BT3HD, dbias_3HD, self.dattended_BTHD,
            self.attended_BTHD, self.lse_BHT, self.qkv_BT3HD, accumulate=accumulate,
        )  # fmt: skip
        if self.cos_sin_2SR is not None:
            self.kernels.rotary(self.dqkv_BT3HD, self.cos_sin_2SR, backward=True)
        if self.qk_norm is not None:
            self.qk_norm.backward(self.dqkv_BT3HD, self.raw_BT3HD, accumulate)
        if dbias_3HD is None:
            self.qkv.backward_bias(dqkv_N3C, accumulate)

        self.qkv.backward_input(self.dnormed_NC, dqkv_N3C)
        self.ranks.sum(self.dnormed_NC)
        self.norm.backward(dstream_NC, self.dnormed_NC, added_bias, accumulate)
        # This comes last, because it reads the norm's output, which has only now been rewritten.
        self.qkv.backward_weight(dqkv_N3C, self.norm.out_NC, accumulate)

    def recompute_cheap(self) -> None:
        """Fill `qkv_BT3HD` again, for `--recompute cheap`, if it is not the array that is kept."""
        if self.qk_norm is not None:
            self._norm_and_rotate()


class MLP:
    """stream + down(gelu(up(norm(stream))))"""

    UP_PARTS = 1  # `up` has this many times F outputs

    @classmethod
    def declare(cls, name: str, config: ModelConfig) -> list[Spec]:
        F, has_bias, parts = config.mlp_dim, config.has_mlp_biases, cls.UP_PARTS
        return [
            *Linear.declare_expanding(f"{name}.c_fc", parts * F, config, has_bias, stacked=parts),
            *Linear.declare_projection(f"{name}.c_proj", F, config, has_bias),
        ]

    def __init__(self, name: str, setup: LayerSetup, norm: Norm) -> None:
        config, buffers = setup.config, setup.buffers
        self.kernels, self.ranks = setup.backend.kernels, setup.ranks
        self.erf = config.gelu == "erf"
        self.norm = norm
        self.up = Linear(f"{name}.c_fc", setup)
        self.down = Linear(f"{name}.c_proj", setup)

        N, C, F = setup.N, config.n_embd, config.mlp_dim // self.ranks.size
        self.pre_NF = buffers.activation("pre", "costly", N, self.UP_PARTS * F)  # `up`'s output
        self.hidden_NF = buffers.activation("hidden", "cheap", N, F)
        self.branch_NC = buffers.scratch("branch", N, C)
        self.dpre_NF = buffers.backward_scratch("dhidden", N, self.UP_PARTS * F)
        self.dnormed_NC = buffers.backward_scratch("branch", N, C)

    def forward(self, stream: Stream, *, need_output: bool = True) -> Stream:
        """Without `need_output`, it stops once it has computed all that backward reads."""
        self._up_and_activation(self.norm.forward(stream))
        if not need_output:
            return stream
        self.down.forward(self.branch_NC, self.hidden_NF, add_bias=False)
        self.ranks.sum(self.branch_NC)
        return Stream(self.norm.stream_NC, self.branch_NC, self.down.bias)

    def _up_and_activation(self, normed_NC: Array) -> None:
        """One kernel is `up`, its bias and GELU. It stores `pre_NF` without the bias."""
        self.kernels.linear_gelu_forward(
            self.hidden_NF, self.pre_NF, normed_NC, self.up.weight.value, value_of(self.up.bias),
            erf=self.erf,
        )  # fmt: skip

    def backward(
        self, dstream_NC: Array, dbranch_NC: Array, added_bias: Parameter | None, accumulate: bool
    ) -> None:
        """Add to `dstream_NC` the gradient that reaches the stream through this branch."""
        self.down.backward_weight(dbranch_NC, self.hidden_NF, accumulate)
        self._backward_to_pre(dbranch_NC, accumulate)
        self.up.backward_input(self.dnormed_NC, self.dpre_NF)
        self.ranks.sum(self.dnormed_NC)
        self.norm.backward(dstream_NC, self.dnormed_NC, added_bias, accumulate)
        self.up.backward_weight(self.dpre_NF, self.norm.out_NC, accumulate)

    def _backward_to_pre(self, dbranch_NC: Array, accumulate: bool) -> None:
        """One kernel goes back through `down`, GELU and the bias of `up`."""
        self.kernels.linear_gelu_backward(
            self.dpre_NF, grad_of(self.up.bias), dbranch_NC, self.down.weight.value,
            self.pre_NF, value_of(self.up.bias), accumulate=accumulate, erf=self.erf,
        )  # fmt: skip

    def recompute_cheap(self) -> None:
        """Fill `hidden_NF` again, for `--recompute cheap`."""
        self.kernels.gelu_forward(self.hidden_NF, self.pre_NF, value_of(self.up.bias), erf=self.erf)


class SwiGLU(MLP):
    """Llama's MLP: stream + down(silu(gate(x)) * up(x)), where x = norm(stream)

    One linear layer computes both: each row of `pre_NF` is `gate`'s F outputs, and then `up`'s.
    """

    UP_PARTS = 2

    def __init__(self, name: str, setup: LayerSetup, norm: Norm) -> None:
        super().__init__(name, setup, norm)
        N, F = self.hidden_NF.shape
        self.pre_N2F = self.pre_NF.reshape(N, 2, F)
        self.dhidden_NF = setup.buffers.backward_scratch("branch", N, F)

    def _up_and_activation(self, normed_NC: Array) -> None:
        self.up.forward(self.pre_NF, normed_NC)
        self.kernels.swiglu_forward(self.hidden_NF, self.pre_N2F)

    def _backward_to_pre(self, dbranch_NC: Array, accumulate: bool) -> None:
        self.down.backward_input(self.dhidden_NF, dbranch_NC)
        dpre_N2F = self.dpre_NF.reshape(self.pre_N2F.shape)
        self.kernels.swiglu_backward(dpre_N2F, self.dhidden_NF, self.pre_N2F)
        self.up.backward_bias(self.dpre_NF, accumulate)

    def recompute_cheap(self) -> None:
        self.kernels.swiglu_forward(self.hidden_NF, self.pre_N2F)


MLPS: dict[str, type[MLP]] = {"gelu": MLP, "swiglu": SwiGLU}


# All logits at once would be the largest activation by far, so they exist for one chunk of rows at
# a time. Each further chunk costs a pass over the head's fp32 gradient, so chunks are large: 8,192
# rows of GPT-2's vocabulary in bf16 take 0.8 GB.
_CHUNK_BYTES = 8192 * 50304 * 2


class Head:
    """The final norm, the linear layer that gives each token's logit, and the loss."""

    def __init__(self, setup: LayerSetup) -> None:
        config, buffers = setup.config, setup.buffers
        self.kernels, self.ranks = setup.backend.kernels, setup.ranks
        N, C = setup.N, config.n_embd
        self.norm = Norm("ln_f", setup, buffers.activation("head input", "checkpoint", N, C))
        self.linear = Linear("wte" if config.tied_head else "lm_head", setup)
        self.own_ids = own_token_ids(config, self.ranks)

        # Scores and samples come from fp32 logits. In training, logits become their own gradient,
        # which products read, so they have the model's type.
        is_exact = buffers.recompute is None
        itemsize = max(setup.backend.itemsize, 4) if is_exact else setup.backend.itemsize
        row_bytes = config.padded_vocab_size // self.ranks.size * itemsize
        self.chunks = _even_chunks(N, most_rows=_CHUNK_BYTES // max(row_bytes, 1))
        chunk_rows, V = self.chunks[0].stop, len(self.linear.weight.value)
        self.targets_N = buffers.token_ids(N)
        self.logits_NV = buffers.scratch("logits", chunk_rows, V, float32=is_exact)
        self.losses_N = buffers.scratch("losses", N, float32=True)
        self.statistics = buffers.scratch(
            "statistics", self.ranks.size * chunk_rows * 3, float32=True
        )
        self.dnormed_NC = buffers.backward_scratch("branch", N, C)

    def set_targets(self, targets_BT: NDArray[Any]) -> None:
        """Upload the ids, counted from this rank's first. A negative one is not scored."""
        targets_N = targets_BT.astype(np.int32).ravel()
        self.kernels.upload(self.targets_N, targets_N - self.own_ids.start)

    def forward(self, stream: Stream) -> None:
        """Apply the final norm. The methods below go on from its output."""
        self.norm.forward(stream)

    def logits(self, rows: slice) -> Array:
        """One chunk's logits, with the vocabulary's padding. The next call overwrites them.

        In 16 bits each row is less its mean, which softmax ignores: see `centring.py`.
        """
        logits_NV = self.logits_NV[: rows.stop - rows.start]
        self.linear.forward(logits_NV, self.norm.out_NC[rows])
        return logits_NV

    def losses(self) -> Array:
        """Each token's cross-entropy loss."""
        for rows in self.chunks:
            self._cross_entropy(self.logits(rows), rows, dloss_1=None)
        return self.losses_N

    def losses_and_backward(
        self, dstream_NC: Array, dloss_1: Array, added_bias: Parameter | None, accumulate: bool
    ) -> Array:
        """Each token's loss. Overwrites `dstream_NC` with the gradient of `dloss` times their sum.

        The two go together because a chunk's logits are gone once the next chunk begins.
        """
        weight = self.linear.weight
        for index, rows in enumerate(self.chunks):
            normed_NC, dnormed_NC = self.norm.out_NC[rows], self.dnormed_NC[rows]
            adds = accumulate or index > 0
            if self.ranks.size == 1:  # one call does the four steps below, and may fuse some
                self.kernels.linear_cross_entropy(
                    self.losses_N[rows], dnormed_NC, weight.grad, self.logits_NV[: len(normed_NC)],
                    normed_NC, weight.value, self.targets_N[rows], dloss_1,
                    vocab_size=len(self.own_ids), accumulate=adds,
                )  # fmt: skip
            else:
                logits_NV = self.logits(rows)
                self._cross_entropy(logits_NV, rows, dloss_1)
                dlogits_NV = logits_NV  # the kernel has replaced the logits with their gradient
                self.linear.backward_input(dnormed_NC, dlogits_NV)
                self.linear.backward_weight(dlogits_NV, normed_NC, adds)
        self.ranks.sum(self.dnormed_NC)
        self.norm.backward(dstream_NC, self.dnormed_NC, added_bias, accumulate, add_to_stream=False)
        return self.losses_N

    def _cross_entropy(self, logits_NV: Array, rows: slice, dloss_1: Array | None) -> None:
        losses_N, targets_N, V = self.losses_N[rows], self.targets_N[rows], len(self.own_ids)
        if self.ranks.size == 1:
            self.kernels.cross_entropy(
                losses_N, logits_NV, targets_N, vocab_size=V, loss_scale_1=dloss_1
            )
        else:
            statistics_PN3 = self.softmax_statistics(logits_NV, rows)
            self.kernels.split_cross_entropy(
                losses_N, logits_NV, targets_N, statistics_PN3, vocab_size=V, loss_scale_1=dloss_1
            )

    def softmax_statistics(self, logits_NV: Array, rows: slice) -> Array:
        """From each of the P ranks: a row's largest logit, sum of exps, and target's logit."""
        P, N = self.ranks.size, len(logits_NV)
        statistics_PN3 = self.statistics[: P * N * 3].reshape(P, N, 3)
        self.kernels.logit_statistics(
            statistics_PN3[self.ranks.rank], logits_NV, self.targets_N[rows],
            vocab_size=len(self.own_ids),
        )  # fmt: skip
        self.ranks.gather(statistics_PN3)
        return statistics_PN3


def own_token_ids(config: ModelConfig, ranks: Group) -> range:
    """The part of the vocabulary that this rank holds. On one device, that is all of it."""
    (tokens,) = Embedding.declare_tokens("wte", config)
    return tokens.share(ranks.rank, ranks.size)


def rotary_table(setup: LayerSetup) -> Array:
    """The cosine and sine of the angle by which each of S positions rotates each of R pairs."""
    config, dtype = setup.config, np.dtype(setup.backend.full_dtype)
    S = setup.T if setup.cache is None else setup.cache.window

    def compute() -> NDArray[Any]:
        angles_SR = np.outer(np.arange(S, dtype=dtype), config.rotary_frequencies().astype(dtype))
        return np.stack([np.cos(angles_SR), np.sin(angles_SR)])

    return setup.buffers.constant("cos_sin", compute)


def _by_token(x: Array) -> Array:
    """A view of a (B, T, ...) array as a matrix with one row for each token."""
    return x.reshape(x.shape[0] * x.shape[1], -1)


def _even_chunks(rows: int, most_rows: int) -> list[slice]:
    """The fewest chunks of at most about `most_rows`. All but the last are a multiple of 128."""
    count = math.ceil(rows / max(most_rows // 128 * 128, 128))
    size = math.ceil(rows / (count * 128)) * 128
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
