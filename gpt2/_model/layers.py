"""The model's layers. Each declares its parameters, and has a forward with its backward below.

There is no autograd. A backward is its forward read from the bottom up: it is given the gradient of
the layer's output, stores the gradients of its parameters, and passes on that of its input. With
`accumulate`, the parameters' gradients are added to those of earlier micro-batches.

Kernels write into their first arguments. A name ends in its array's shape: B rows of T tokens,
N = B * T, C channels, H heads of size D, F the MLP's width, V the vocabulary. A digit is that very
size: `dloss_1` is an array of one number on the device. `dx` is the gradient of `x`.

Layers get their arrays from `buffers.py`. An activation is an array that backward reads; "costly"
or "cheap" says what computing it again would take. Scratch is for short-lived values, so all layers
that ask for scratch of the same name share one array.

Under tensor parallelism each rank has some of the heads, of the MLP's width and of the vocabulary,
and `ranks.sum`, an all-reduce, adds up their results. On one device it does nothing.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.interface import Array, Kernels
from gpt2._model.adapter import adapters_of
from gpt2._model.architecture import ModelConfig
from gpt2._model.frozen_products import products_of
from gpt2._model.layer_setup import Dropout, LayerSetup
from gpt2._model.narrow_matrix import NarrowMatrix
from gpt2._model.parameters import Parameter
from gpt2._model.rotary import rotary_table
from gpt2._model.spec import Spec, initial_std
from gpt2._ranks.group import Group


class Linear:
    """out = x @ weight.T + bias

    Its backward is three methods, for the gradients of x, the weight and the bias. The layer that
    owns it calls each, unless one of its own kernels computes that gradient on the way.
    """

    @staticmethod
    def declare_expanding(
        name: str,
        outputs: int,
        config: ModelConfig,
        has_bias: bool,
        stacked: int = 1,
        first_matrix_parts: int = 1,
    ) -> list[Spec]:
        """A layer that reads the residual stream. Tensor-parallel ranks divide its outputs."""
        weight = Spec(
            f"{name}.weight",
            (outputs, config.n_embd),
            std=initial_std(config, config.init),
            axis=0,
            stacked=stacked,
            first_matrix_parts=first_matrix_parts,
        )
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
        self.adapters = adapters_of(name, setup)  # None without LoRA
        # A frozen layer with no adapters has no weight gradient, so nothing keeps its input for it.
        self.needs_input = self.weight.grad is not None or self.adapters is not None
        # These are the kernels, unless a frozen weight is stored in fewer bits, or rounded.
        self.products = products_of(self.weight, setup)
        # Whether it is one plain product, which another layer's kernel may then take over.
        self.is_plain = self.products is self.kernels and self.adapters is None

    def forward(self, out: Array, x: Array, *, add_bias: bool = True) -> None:
        bias = self.bias.value if add_bias and self.bias is not None else None
        self.products.linear_forward(out, x, self.weight.value, bias)
        if self.adapters is not None:
            self.adapters.forward(out, x)

    def forward_without_output(self, x: Array) -> None:
        """Compute only what backward reads."""
        if self.adapters is not None:
            self.adapters.project_down(x)

    def backward_input(self, dx: Array, dout: Array) -> None:
        """dx = dout @ weight"""
        self.products.linear_backward_input(dx, dout, self.weight.value)
        if self.adapters is not None:
            self.adapters.backward_input(dx, dout)

    def backward_weight(self, dout: Array, x: Array, accumulate: bool) -> None:
        """dweight = dout.T @ x, unless the weight is frozen. This comes after `backward_input`."""
        if self.weight.grad is not None:
            self.kernels.linear_backward_weight(self.weight.grad, dout, x, accumulate=accumulate)
        if self.adapters is not None:
            self.adapters.backward_weight(dout, x, accumulate)

    def backward_bias(self, dout: Array, accumulate: bool) -> None:
        """dbias = the sum of the rows of dout"""
        if (dbias := grad_of(self.bias)) is not None:
            self.kernels.bias_backward(dbias, dout, accumulate=accumulate)


def value_of(parameter: Parameter | None) -> Array | None:
    return None if parameter is None else parameter.value


def grad_of(parameter: Parameter | None) -> Array | None:
    return None if parameter is None else parameter.grad


@dataclass(frozen=True)
class Stream:
    """The residual stream, with an addition still to be made: residual + branch + bias.

    Where nanoGPT writes `x = x + attention(norm(x))`, we leave the `+`, and the bias of the last
    linear layer, to the next norm. That norm must read every element anyway, so the addition costs
    no pass over memory. That bias gets its gradient in `BranchEnd.backward`.
    """

    residual_NC: Array
    branch_NC: Array | None = None  # None if there is nothing to add
    bias: Parameter | None = None
    dropout: Dropout = field(default_factory=Dropout)  # of branch + bias

    def add_into(self, out_NC: Array, kernels: Kernels) -> None:
        """Make the addition now, where no norm follows to make it."""
        kernels.add_branch(
            out_NC, self.residual_NC, self.branch_NC, value_of(self.bias),
            dropout=self.dropout.rate, seeds_B=self.dropout.seeds,
        )  # fmt: skip


class BranchEnd:
    """stream = residual + dropout(branch + bias), with the bias of the branch's last layer."""

    def __init__(self, name: str, bias: Parameter | None, setup: LayerSetup) -> None:
        self.kernels, self.bias = setup.backend.kernels, bias
        self.dropout = setup.masks.dropout(name, setup.additions.dropout)
        if self.dropout.rate:
            self.dbranch_NC = setup.buffers.scratch("dbranch", setup.N, setup.config.n_embd)

    def forward(self, residual_NC: Array, branch_NC: Array) -> Stream:
        return Stream(residual_NC, branch_NC, self.bias, self.dropout)

    def backward(self, dstream_NC: Array, accumulate: bool) -> Array:
        """Compute the bias's gradient, and return the branch's."""
        dbias_C = grad_of(self.bias)
        if self.dropout.rate:  # one kernel goes back through the dropout and sums up dbias
            self.kernels.dropout_backward(
                self.dbranch_NC, dbias_C, dstream_NC, self.dropout.seeds,
                dropout=self.dropout.rate, accumulate=accumulate,
            )  # fmt: skip
            return self.dbranch_NC
        if dbias_C is not None:
            self.kernels.bias_backward(dbias_C, dstream_NC, accumulate=accumulate)
        return dstream_NC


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
        self.tokens_BT = setup.buffers.token_ids(setup.B, setup.T)
        # In 16 bits the head's matrix is stored less its mean row: see `centring.py`.
        self.mean_row_C = setup.parameters.mean_C if setup.config.tied_head else None
        # A tied head's backward comes first, and has already written its part of wte's gradient.
        self.follows_tied_head = setup.config.tied_head
        self.parameters = setup.parameters
        self.masks, self.end = setup.masks, BranchEnd("embedding", None, setup)
        if isinstance(self.wte.value, NarrowMatrix):
            B, T = self.tokens_BT.shape
            self.rows_NC = setup.buffers.scratch("wide", setup.N, setup.config.n_embd)
            self.places_BT = setup.buffers.constant(
                "places", lambda: np.arange(B * T).reshape(B, T)
            )

    def set_tokens(self, tokens_BT: NDArray[Any]) -> None:
        """Upload the ids. Another rank's id becomes negative here, and so embeds as zeros."""
        own_BT = tokens_BT - np.int64(self.own_ids.start)
        own_BT[tokens_BT >= self.own_ids.stop] = -1
        self.kernels.upload(self.tokens_BT, own_BT.astype(np.int32))

    def forward(self, out_NC: Array) -> Stream:
        self.parameters.wait_for("wte", "wpe")
        # Only rank 0 adds the positions, so that the all-reduce counts them once.
        wpe_SC = value_of(self.wpe) if self.ranks.rank == 0 else None
        tokens_BT, wte_VC, mean_row_C = self.tokens_BT, self.wte.value, self.mean_row_C
        if isinstance(wte_VC, NarrowMatrix):  # only the batch's rows are widened, and in its order
            self.kernels.widen(
                self.rows_NC, *wte_VC.stored(slice(None)), bits=wte_VC.bits,
                rows_N=tokens_BT.reshape(-1), mean_row_C=mean_row_C,
            )  # fmt: skip
            tokens_BT, wte_VC, mean_row_C = self.places_BT, self.rows_NC, None
        self.kernels.embedding_forward(
            out_NC, tokens_BT, wte_VC, wpe_SC,
            mean_row_C=mean_row_C, positions_BT=self.masks.positions_BT,
            dropout=self.end.dropout.rate, seeds_B=self.end.dropout.seeds,
        )  # fmt: skip
        self.ranks.sum(out_NC)
        return Stream(out_NC)

    def backward(self, dout_NC: Array, accumulate: bool) -> None:
        dout_NC = self.end.backward(dout_NC, accumulate)
        if self.wte.grad is not None:
            accumulates = accumulate or self.follows_tied_head
            self._add_to_rows(self.wte.grad, self.tokens_BT, dout_NC, accumulates)
        self.backward_positions(dout_NC, accumulate)

    def backward_positions(self, dout_NC: Array, accumulate: bool) -> None:
        if (dwpe_SC := grad_of(self.wpe)) is None:
            return
        if self.masks.positions_BT is not None:  # packed rows look their positions up
            self._add_to_rows(dwpe_SC, self.masks.positions_BT, dout_NC, accumulate)
        else:  # the same T vectors are added to every row, as a bias would be
            B, T = self.tokens_BT.shape
            dout_BX = dout_NC.reshape(B, -1)
            self.kernels.bias_backward(dwpe_SC[:T].reshape(-1), dout_BX, accumulate=accumulate)

    def _add_to_rows(self, dtable: Array, ids_BT: Array, dout_NC: Array, accumulate: bool) -> None:
        """Add each token's gradient to its id's row of `dtable`, from zero unless `accumulate`."""
        if not accumulate:
            self.kernels.clear(dtable)
        self.kernels.embedding_backward(dtable, dout_NC, ids_BT)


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
        self.kernels, self.eps = setup.backend.kernels, setup.config.stream_eps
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
            dropout=stream.dropout.rate, seeds_B=stream.dropout.seeds,
        )  # fmt: skip
        return self.out_NC

    def backward(
        self,
        dstream_NC: Array,
        dout_NC: Array,
        accumulate: bool,
        *,
        need_output: bool,
        add_to_stream: bool = True,
    ) -> None:
        """Add the input's gradient to `dstream_NC`. With `need_output`, write `out_NC` again."""
        self.kernels.layernorm_backward(
            dstream_NC, self.weight.grad, grad_of(self.bias),
            dout_NC, self.stream_NC, self.mean_N, self.rstd_N, self.weight.value,
            add_to_stream=add_to_stream, accumulate=accumulate,
            out_NC=self.out_NC if need_output else None,
            bias_C=value_of(self.bias) if need_output else None,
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
        self.masks = setup.masks

    def forward(self, out_BT3HD: Array, qkv_BT3HD: Array, cos_sin_2SR: Array | None) -> None:
        self.kernels.qk_norm_forward(
            out_BT3HD, qkv_BT3HD, self.q_weight.value, self.k_weight.value, eps=self.eps,
            turns_2SR=cos_sin_2SR, positions_BT=self.masks.positions_BT,
        )  # fmt: skip

    def backward(
        self, dqkv_BT3HD: Array, qkv_BT3HD: Array, cos_sin_2SR: Array | None, accumulate: bool
    ) -> None:
        """Turn the output's gradient into the input's, in place."""
        # All heads share the weights, so the ranks all-reduce their gradients. Every rank then
        # holds the total, so only rank 0 accumulates the next micro-batch onto it.
        self.kernels.qk_norm_backward(
            dqkv_BT3HD, self.q_weight.grad, self.k_weight.grad,
            qkv_BT3HD, self.q_weight.value, self.k_weight.value,
            eps=self.eps, accumulate=accumulate and self.ranks.rank == 0,
            turns_2SR=cos_sin_2SR, positions_BT=self.masks.positions_BT,
        )  # fmt: skip
        for weight in (self.q_weight, self.k_weight):
            if weight.grad is not None:
                self.ranks.sum(weight.grad)


class Attention:
    """stream + projection(causal_self_attention(qkv(norm(stream))))

    In grouped-query attention G heads of queries share each head of keys and values. The 3 of
    `qkv_BT3HD` then grows to G + 2: it has G sets of queries, the keys and the values, each with H
    heads. Query head (g, h) attends to key head h, and writes head h * G + g of `attended_BTHD`.
    """

    @staticmethod
    def declare(name: str, config: ModelConfig) -> list[Spec]:
        G, H, D = config.queries_per_key, config.kv_heads, config.head_dim
        qkv = Linear.declare_expanding(
            f"{name}.c_attn",
            (G + 2) * H * D,
            config,
            config.has_qkv_bias,
            stacked=G + 2,
            first_matrix_parts=G,
        )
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
        self.end = BranchEnd(name, self.projection.bias, setup)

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
        # The scratch named "branch" holds these three in turn: each is used before the next.
        self.branch_NC = buffers.scratch("branch", N, C)
        self.dattended_BTHD = buffers.backward_scratch("branch", B, T, H * G, D)
        self.dqkv_BT3HD = buffers.backward_scratch("dhidden", B, T, G + 2, H, D)
        self.dnormed_NC = buffers.backward_scratch("branch", N, C)
        layer = int(name.split(".")[1])
        self.cos_sin_2SR, self.window = rotary_table(setup, layer), config.window_of(layer)
        self.masks, own_heads = setup.masks, range(config.n_head)[self.ranks.own(config.n_head)]
        rate = setup.additions.attention_dropout
        self.dropout = setup.masks.dropout(f"{name} scores", rate, own_heads)

    def forward(self, stream: Stream, *, need_output: bool = True) -> Stream:
        """With `need_output=False`, for recomputation, skip the output projection."""
        normed_NC = self.norm.forward(stream)
        self.qkv.forward(by_token(self.raw_BT3HD), normed_NC)
        self._norm_and_rotate()
        if self.cache is None:
            self._attend()
        else:
            self.cache.attend(
                self.name, self.attended_BTHD, self.qkv_BT3HD, self.masks.positions_BT, self.window
            )
        if not need_output:
            self.projection.forward_without_output(by_token(self.attended_BTHD))
            return stream
        # The projection's bias is added later, with the branch: see `Stream`.
        self.projection.forward(self.branch_NC, by_token(self.attended_BTHD), add_bias=False)
        self.ranks.sum(self.branch_NC)
        return self.end.forward(self.norm.stream_NC, self.branch_NC)

    def _norm_and_rotate(self) -> None:
        if self.qk_norm is not None:  # its kernel also rotates
            self.qk_norm.forward(self.qkv_BT3HD, self.raw_BT3HD, self.cos_sin_2SR)
        elif self.cos_sin_2SR is not None:
            self.kernels.rotary(
                self.qkv_BT3HD, self.cos_sin_2SR, positions_BT=self.masks.positions_BT
            )

    def _attend(self) -> None:
        self.kernels.attention_forward(
            self.attended_BTHD, self.lse_BHT, self.qkv_BT3HD, **self._mask(self.masks.positions_BT)
        )

    def _mask(self, positions_BT: Array | None) -> dict[str, Any]:
        """What is hidden besides the future: other documents, old tokens, and dropout's share."""
        rate, seeds_BH = self.dropout.rate, self.dropout.seeds
        return dict(positions_BT=positions_BT, window=self.window, dropout=rate, seeds_BH=seeds_BH)

    def backward(self, dstream_NC: Array, dbranch_NC: Array, accumulate: bool) -> None:
        """Add to `dstream_NC` the gradient that reaches the stream through this branch."""
        dqkv_N3C, positions_BT = by_token(self.dqkv_BT3HD), self.masks.positions_BT
        dbranch_NC = self.end.backward(dbranch_NC, accumulate)
        self.projection.backward_input(by_token(self.dattended_BTHD), dbranch_NC)

        # The attention kernel also sums up the QKV bias's gradient, if nothing lies between them.
        dbias_3C, dbias_3HD = grad_of(self.qkv.bias), None
        if dbias_3C is not None and self.cos_sin_2SR is None and self.qk_norm is None:
            dbias_3HD = dbias_3C.reshape(self.qkv_BT3HD.shape[2:])
        self._attend_backward(dbias_3HD, accumulate)
        if self.qk_norm is not None:
            self.qk_norm.backward(self.dqkv_BT3HD, self.raw_BT3HD, self.cos_sin_2SR, accumulate)
        elif self.cos_sin_2SR is not None:
            self.kernels.rotary(
                self.dqkv_BT3HD, self.cos_sin_2SR, backward=True, positions_BT=positions_BT
            )
        if dbias_3HD is None:
            self.qkv.backward_bias(dqkv_N3C, accumulate)

        self.qkv.backward_input(self.dnormed_NC, dqkv_N3C)
        with self.ranks.summing(self.dnormed_NC):
            self.projection.backward_weight(dbranch_NC, by_token(self.attended_BTHD), accumulate)
        self.norm.backward(
            dstream_NC, self.dnormed_NC, accumulate, need_output=self.qkv.needs_input
        )
        # This comes last, because it reads the norm's output, which has only now been rewritten.
        self.qkv.backward_weight(dqkv_N3C, self.norm.out_NC, accumulate)

    def _attend_backward(self, dbias_3HD: Array | None, accumulate: bool) -> None:
        self.kernels.attention_backward(
            self.dqkv_BT3HD, dbias_3HD, self.dattended_BTHD, self.attended_BTHD, self.lse_BHT,
            self.qkv_BT3HD, accumulate=accumulate, **self._mask(self.masks.positions_BT),
        )  # fmt: skip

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
        self.end = BranchEnd(name, self.down.bias, setup)

        N, C, F = setup.N, config.n_embd, config.mlp_dim // self.ranks.size
        self.pre_NF = buffers.activation("pre", "costly", N, self.UP_PARTS * F)  # `up`'s output
        if self.down.needs_input:
            self.hidden_NF = buffers.activation("hidden", "cheap", N, F)
        else:
            self.hidden_NF = buffers.scratch("hidden", N, F)
        self.branch_NC = buffers.scratch("branch", N, C)
        self.dpre_NF = buffers.backward_scratch("dhidden", N, self.UP_PARTS * F)
        self.dnormed_NC = buffers.backward_scratch("branch", N, C)

    def forward(self, stream: Stream, *, need_output: bool = True) -> Stream:
        """With `need_output=False`, for recomputation, skip the output projection."""
        self._up_and_activation(self.norm.forward(stream))
        if not need_output:
            self.down.forward_without_output(self.hidden_NF)
            return stream
        self.down.forward(self.branch_NC, self.hidden_NF, add_bias=False)
        self.ranks.sum(self.branch_NC)
        return self.end.forward(self.norm.stream_NC, self.branch_NC)

    def _up_and_activation(self, normed_NC: Array) -> None:
        """One kernel is `up`, its bias and GELU. It stores `pre_NF` without the bias."""
        if self.up.is_plain:
            self.kernels.linear_gelu_forward(
                self.hidden_NF, self.pre_NF, normed_NC,
                self.up.weight.value, value_of(self.up.bias), erf=self.erf,
            )  # fmt: skip
        else:
            self.up.forward(self.pre_NF, normed_NC, add_bias=False)
            self._activation()

    def backward(self, dstream_NC: Array, dbranch_NC: Array, accumulate: bool) -> None:
        """Add to `dstream_NC` the gradient that reaches the stream through this branch."""
        dbranch_NC = self.end.backward(dbranch_NC, accumulate)
        self._backward_to_pre(dbranch_NC, accumulate)
        self.up.backward_input(self.dnormed_NC, self.dpre_NF)
        with self.ranks.summing(self.dnormed_NC):
            self.down.backward_weight(dbranch_NC, self.hidden_NF, accumulate)
        self.norm.backward(dstream_NC, self.dnormed_NC, accumulate, need_output=self.up.needs_input)
        self.up.backward_weight(self.dpre_NF, self.norm.out_NC, accumulate)

    def _backward_to_pre(self, dbranch_NC: Array, accumulate: bool) -> None:
        """One kernel goes back through `down`, GELU and the bias of `up`."""
        if self.down.is_plain:
            self.kernels.linear_gelu_backward(
                self.dpre_NF, grad_of(self.up.bias), dbranch_NC, self.down.weight.value,
                self.pre_NF, value_of(self.up.bias), accumulate=accumulate, erf=self.erf,
            )  # fmt: skip
        else:
            self.down.backward_input(self.dpre_NF, dbranch_NC)
            self.kernels.gelu_backward(
                self.dpre_NF, grad_of(self.up.bias), self.pre_NF, value_of(self.up.bias),
                accumulate=accumulate, erf=self.erf,
            )  # fmt: skip

    def recompute_cheap(self) -> None:
        """Fill `hidden_NF` again, for `--recompute cheap`, if backward reads it."""
        if self.down.needs_input:
            self._activation()

    def _activation(self) -> None:
        self.kernels.gelu_forward(self.hidden_NF, self.pre_NF, value_of(self.up.bias), erf=self.erf)


class SwiGLU(MLP):
    """Llama's MLP: stream + down(silu(gate(x)) * up(x)), where x = norm(stream)

    One linear layer computes both: each row of `pre_NF` is `gate`'s F outputs, and then `up`'s.
    Gemma's GeGLU is the same with GELU for SiLU.
    """

    UP_PARTS = 2

    def __init__(self, name: str, setup: LayerSetup, norm: Norm) -> None:
        super().__init__(name, setup, norm)
        N, F = self.hidden_NF.shape
        self.gelu = setup.config.gelu if setup.config.mlp == "geglu" else None
        self.pre_N2F = self.pre_NF.reshape(N, 2, F)
        self.dhidden_NF = setup.buffers.backward_scratch("branch", N, F)

    def _up_and_activation(self, normed_NC: Array) -> None:
        self.up.forward(self.pre_NF, normed_NC)
        self._activation()

    def _backward_to_pre(self, dbranch_NC: Array, accumulate: bool) -> None:
        self.down.backward_input(self.dhidden_NF, dbranch_NC)
        dpre_N2F = self.dpre_NF.reshape(self.pre_N2F.shape)
        self.kernels.swiglu_backward(dpre_N2F, self.dhidden_NF, self.pre_N2F, gelu=self.gelu)
        self.up.backward_bias(self.dpre_NF, accumulate)

    def _activation(self) -> None:
        self.kernels.swiglu_forward(self.hidden_NF, self.pre_N2F, gelu=self.gelu)


MLPS: dict[str, type[MLP]] = {"gelu": MLP, "swiglu": SwiGLU, "geglu": SwiGLU}


def own_token_ids(config: ModelConfig, ranks: Group) -> range:
    """The part of the vocabulary that this rank holds. On one device, that is all of it."""
    (tokens,) = Embedding.declare_tokens("wte", config)
    return tokens.share(ranks.rank, ranks.size)


def by_token(x: Array) -> Array:
    """A view of a (B, T, ...) array as a matrix with one row for each token."""
    return x.reshape(x.shape[0] * x.shape[1], -1)
