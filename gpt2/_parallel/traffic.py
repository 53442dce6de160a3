"""How much the ranks of a run send each other."""

from gpt2._backend.choice import ITEMSIZES
from gpt2._model.model import Model
from gpt2._parallel.reducing import shares_token_gradients
from gpt2._train.muon import batches_of, direction_dtype
from gpt2._train.step import StepShape


def traffic(model: Model, shape: StepShape) -> dict[str, int]:
    """The bytes that this model's rank sends in a step, for each kind of parallelism and Muon.

    In a ring of n ranks, a reduce-scatter or an all-gather sends (n - 1) / n of its array, and an
    all-reduce is one of each.
    """
    config, mesh, itemsize = model.config, model.mesh, model.backend.itemsize
    tokens = shape.micro_batches * shape.batch_size * shape.seq_len
    stream_bytes = tokens * config.n_embd * itemsize

    # Gradients are scattered. Then their sums are gathered, or under ZeRO the new weights.
    sent_size = 2 if shape.reduces_in_16_bits else 4
    data_bytes = 2 * 4 if mesh.is_last else 0  # the count of scored tokens
    for bucket in model.parameters.trained:
        data_bytes += len(bucket.values) * (
            sent_size + (itemsize if bucket.group.is_sharded else sent_size)
        )
    if shares_token_gradients(model, N := shape.batch_size * shape.seq_len):
        data_bytes += mesh.data.size * N * (config.n_embd * itemsize + 4)

    # Attention and the MLP each sum the stream once in forward and once in backward. The model's
    # two ends, the embedding and the head, each sum it once.
    layers, ends = len(mesh.layers(config.n_layer)), [mesh.is_first, mesh.is_last].count(True)
    sums = 4 * layers + ends
    if shape.recompute == "block" and not config.parallel_residual:
        sums += layers - 1 if mesh.is_last else layers
    statistics_bytes = tokens * 3 * 4 * mesh.tensor.size if mesh.is_last else 0

    # In the place of each end that it lacks, a stage sends the stream or its gradient.
    pipeline_bytes = (2 - ends) * stream_bytes
    if config.tied_head and mesh.pipeline.size > 1:
        tied = [bucket for bucket in model.parameters.trained if bucket.module == "wte"]
        pipeline_bytes += sum(4 * len(bucket.master) for bucket in tied)

    tensor_bytes = 2 * sums * stream_bytes + statistics_bytes
    return {
        "data": round(data_bytes * (mesh.data.size - 1) / mesh.data.size),
        "tensor": round(tensor_bytes * (mesh.tensor.size - 1) / mesh.tensor.size),
        "pipeline": pipeline_bytes,
        "muon": _muon_bytes(model),
    }


def outer_traffic(model: Model, replicas: int) -> int:
    """The bytes that a rank sends at the end of a round of local steps: an all-reduce in bf16."""
    elements = sum(len(bucket.values) for bucket in model.parameters.trained)
    return round(2 * 2 * elements * (replicas - 1) / replicas)


def _muon_bytes(model: Model) -> int:
    """A rank sends its pieces to their owners, and returns the pieces of the matrices it owns."""
    buckets = [bucket for bucket in model.parameters.buckets if bucket.group.rule == "muon"]
    if not buckets:
        return 0
    elements = 0
    for batch in batches_of(buckets, model.mesh):
        for place, _ in (*batch.to_owners, *batch.from_holders):
            elements += place.stop - place.start
    return elements * ITEMSIZES[direction_dtype(model.backend)]
