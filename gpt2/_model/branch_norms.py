"""Gemma's norms after the branches: stream + norm(branch), where GPT-2 has stream + branch."""

from gpt2._backend.interface import Array
from gpt2._model.layer_setup import LayerSetup
from gpt2._model.layers import MLP, Attention, BranchEnd, Norm, Stream, grad_of


class NormedBranchEnd(BranchEnd):
    """stream = residual + dropout(norm(branch + bias)). It takes the place of a layer's `end`."""

    def __init__(self, name: str, layer: Attention | MLP, setup: LayerSetup) -> None:
        self.kernels, self.plain_end, buffers = setup.backend.kernels, layer.end, setup.buffers
        self.bias, self.plain_end.bias = self.plain_end.bias, None
        N, C, role = setup.N, setup.config.n_embd, name.rpartition(".")[2]
        # The norm's backward needs its input, so the layer now writes its branch to an activation.
        layer.branch_NC = buffers.activation(f"{role} input", "costly", N, C)
        self.norm = Norm(name, setup, layer.branch_NC)
        self.norm.out_NC = buffers.scratch("branch", N, C)
        self.dbranch_NC = buffers.backward_scratch("dbranch before its norm", N, C)

    def forward(self, residual_NC: Array, branch_NC: Array) -> Stream:
        if self.bias is not None:
            branch_NC += self.bias.value
        return self.plain_end.forward(residual_NC, self.norm.forward(Stream(branch_NC)))

    def backward(self, dstream_NC: Array, accumulate: bool) -> Array:
        dnormed_NC = self.plain_end.backward(dstream_NC, accumulate)
        self.norm.backward(
            self.dbranch_NC, dnormed_NC, accumulate, need_output=False, add_to_stream=False
        )
        if (dbias_C := grad_of(self.bias)) is not None:
            self.kernels.bias_backward(dbias_C, self.dbranch_NC, accumulate=accumulate)
        return self.dbranch_NC
