"""Each fused operation twice: as calls of our kernels, and as PyTorch would write it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernels_triton._tuning import workloads
from perf.baseline import HAS_LIGER
from perf.measure import as_numpy, backend, on_gpu, torch_device


@dataclass
class Operation:
    """`forward` fills `outputs`; then `backward` fills `gradients`, one for each of `inputs`."""

    inputs: list[Tensor]
    formula: Callable[..., Any]  # PyTorch's way from inputs to outputs
    forward: Callable[[], None]
    outputs: list[Tensor]
    backward: Callable[[], None]
    output_gradients: list[Tensor]
    gradients: list[Tensor]
    flops: tuple[int, int] = (0, 0)  # of forward and backward, where arithmetic is the limit
    moved_bytes: tuple[int, int] = (0, 0)  # the least traffic, where memory is
    other_formulas: dict[str, Callable[..., Any]] = field(default_factory=dict)


def call(kernel: str, *args: Any, **kwargs: Any) -> Callable[[], None]:
    """One of our kernels on these tensors. A CPU's get views of the same memory."""

    def native(value: Any) -> Any:
        return as_numpy(value) if torch.is_tensor(value) and not on_gpu() else value

    function, positional = getattr(backend().kernels, kernel), list(map(native, args))
    named = {name: native(value) for name, value in kwargs.items()}
    return lambda: function(*positional, **named)


class Maker:
    """Operations at one model's shapes, on the arguments that the tuner uses."""

    def __init__(self, *sizes: int) -> None:
        self.shape = workloads.Shape(*sizes, dtype=backend().dtype)
        torch.manual_seed(0)

    def kernel(self, name: str, **changes: Any) -> tuple[Any, Callable[[], None]]:
        """A kernel's arguments as attributes, and its call on them."""
        where = torch.device(torch_device())
        built = workloads.build(name, self.shape, where, lambda f, given: call(f, **given)())
        arguments = built | changes
        return SimpleNamespace(**arguments), call(name, **arguments)

    def attention(self) -> Operation:
        # The peers are spared the packing of dq, dk and dv, and we the bias gradient.
        b, backward = self.kernel("attention_backward", dbias_3HD=None)
        products = b.out_BTHD.numel() * self.shape.time

        def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

        others = {}
        if on_gpu() and not torch.version.hip and torch.cuda.get_device_capability() >= (8, 0):
            kinds = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
            others = {name: sdpa_kernel(kind)(sdpa) for name, kind in kinds.items()}
        return Operation(
            list(b.qkv_BT3HD.permute(2, 0, 3, 1, 4)), sdpa,
            call("attention_forward", b.out_BTHD, b.lse_BHT, b.qkv_BT3HD),
            [b.out_BTHD.transpose(1, 2)], backward, [b.dout_BTHD.transpose(1, 2)],
            list(b.dqkv_BT3HD.permute(2, 0, 3, 1, 4)),
            flops=(2 * products, 5 * products), other_formulas=others,
        )  # fmt: skip

    def layernorm(self) -> Operation:
        f, forward = self.kernel("layernorm_forward")
        shared = "stream_NC", "mean_N", "rstd_N", "weight_C", "bias_C", "out_NC"
        b, backward = self.kernel("layernorm_backward", **{x: getattr(f, x) for x in shared})

        def with_norm(norm: Callable[..., Tensor]) -> Callable[..., Any]:
            def formula(x: Tensor, y: Tensor, gain: Tensor, shift: Tensor) -> Any:
                total = x + y + f.branch_bias_C  # whose gradient is another kernel's work
                return total, norm(total, gain, shift, 1e-5)

            return formula

        others = {}
        if HAS_LIGER and on_gpu():
            from liger_kernel.transformers.functional import liger_layer_norm

            others["liger"] = with_norm(liger_layer_norm)
        return Operation(
            [f.residual_NC, f.branch_NC, f.weight_C, f.bias_C],
            with_norm(lambda x, *rest: functional.layer_norm(x, x.shape[1:], *rest)),
            forward, [f.stream_NC, f.out_NC], backward, [b.dstream_NC.clone(), b.dout_NC],
            [b.dstream_NC, b.dstream_NC, b.dweight_C, b.dbias_C],
            moved_bytes=(4 * f.out_NC.nbytes, 5 * f.out_NC.nbytes), other_formulas=others,
        )  # fmt: skip

    def gelu(self) -> Operation:
        f, forward = self.kernel("gelu_forward")
        b, backward = self.kernel("gelu_backward", x_NF=f.x_NF, bias_F=f.bias_F)
        return Operation(
            [f.x_NF, f.bias_F], lambda x, bias: functional.gelu(x + bias, approximate="tanh"),
            forward, [f.out_NF], backward, [b.grad_NF.clone()], [b.grad_NF, b.dbias_F],
            moved_bytes=(2 * f.x_NF.nbytes, 3 * f.x_NF.nbytes),
        )  # fmt: skip

    def mlp(self) -> Operation:
        f, up_and_gelu = self.kernel("linear_gelu_forward")
        b, back_to_pre = self.kernel("linear_gelu_backward", pre_NF=f.pre_NF, bias_F=f.bias_F)
        x, up, hidden, down, dout = f.x_NC, f.weight_FC, f.out_NF, b.next_weight_CF, b.dnext_NC
        out, dx = torch.empty_like(x), torch.empty_like(x)
        dup, ddown = (torch.empty_like(weight, dtype=torch.float32) for weight in (up, down))

        def formula(x: Tensor, up: Tensor, bias: Tensor, down: Tensor) -> Tensor:
            return functional.gelu(functional.linear(x, up, bias), approximate="tanh") @ down.T

        forward = _in_turn(up_and_gelu, call("linear_forward", out, hidden, down))
        backward = _in_turn(
            call("linear_backward_weight", ddown, dout, hidden, accumulate=False),
            back_to_pre,
            call("linear_backward_weight", dup, b.dpre_NF, x, accumulate=False),
            call("linear_backward_input", dx, b.dpre_NF, up),
        )
        products = len(x) * up.numel()
        return Operation(
            [x, up, f.bias_F, down], formula, forward, [out], backward, [dout],
            [dx, dup, b.dbias_F, ddown], flops=(4 * products, 8 * products),
        )  # fmt: skip

    def embedding(self) -> Operation:
        f, forward = self.kernel("embedding_forward")
        b, through_tokens = self.kernel("embedding_backward", tokens_BT=f.tokens_BT)
        b.dwte_VC.zero_()  # the kernel adds to it
        ids, dwpe_SC = f.tokens_BT.long(), torch.empty_like(f.wpe_SC, dtype=torch.float32)
        through_positions = call(
            "bias_backward", dwpe_SC.view(-1), b.dout_NC.view(len(ids), -1), accumulate=False
        )
        return Operation(
            [f.wte_VC, f.wpe_SC],
            lambda wte, wpe: (functional.embedding(ids, wte) + wpe).flatten(0, 1),
            forward, [f.out_NC], _in_turn(through_tokens, through_positions), [b.dout_NC],
            [b.dwte_VC, dwpe_SC],
            moved_bytes=(f.out_NC.nbytes, f.out_NC.nbytes),
        )  # fmt: skip


def _in_turn(*calls: Callable[[], None]) -> Callable[[], None]:
    def run() -> None:
        for call in calls:
            call()

    return run
