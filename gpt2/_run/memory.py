"""How much memory a run needs, and what to change if it does not fit.

The plan builds the real model, optimizer and step on a ledger, which counts allocations without
making them. So it cannot drift from what a run allocates.
"""

import bisect
import dataclasses
from dataclasses import dataclass, field
from typing import get_args

from gpt2._backend.choice import Backend
from gpt2._backend.ledger import Ledger, gigabytes
from gpt2._formats import peft
from gpt2._model.architecture import ModelConfig
from gpt2._model.decoder import Decoder
from gpt2._model.layer_setup import Additions
from gpt2._model.lora import USUAL_RANK, Lora
from gpt2._parallel.drivers import model_for, step_for
from gpt2._parallel.local_steps import OuterOptimizer
from gpt2._ranks.mesh import Mesh, divisors
from gpt2._settings import FrozenDType, Recompute
from gpt2._train.optimizer import Optimizer, parameter_groups
from gpt2._train.step import StepShape
from gpt2.config import TrainConfig

_RESERVE_BYTES = 400_000_000  # for BLAS's workspaces, loaded kernels, graphs and kernels' scratch
_RESERVE_SHARE = 0.02  # for the allocator's rounding
# PyTorch's attention takes 12 arrays the size of the residual stream for one backward. The first
# step and the graph each keep a set.
_LIBRARY_ATTENTION_ARRAYS = 2 * 12


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes in bytes."""

    parameters: int  # fp32 weights and gradients, and any 16-bit copy of the weights
    optimizer: int
    activations: int
    sampling: int
    rows: int = 0  # the token ids of whole steps, if the model too is in main memory

    @property
    def arrays(self) -> int:
        return self.parameters + self.optimizer + self.activations + self.sampling

    @property
    def reserve(self) -> int:
        return _RESERVE_BYTES + int(_RESERVE_SHARE * self.arrays)

    @property
    def total(self) -> int:
        return self.arrays + self.rows + self.reserve


@dataclass(frozen=True)
class MemoryPlanner:
    """Plans the memory of the rank that needs most, for any size of micro-batch."""

    model: ModelConfig
    backend: Backend
    seq_len: int
    config: TrainConfig = field(default_factory=TrainConfig)  # for the optimizer's settings
    mesh: Mesh = field(default_factory=Mesh)
    rows: int | None = None  # a data-parallel rank's rows in a step, if --total-batch-size is given
    sample_window: int = 0
    scored_tokens: int = 0  # in a batch of a task that is scored during training
    additions: Additions = field(default_factory=Additions)
    is_pretrained: bool = False
    sides: int = 1  # how many times --seq-len a row is

    def plan(self, batch_size: int, recompute: Recompute) -> MemoryPlan:
        micro_batches = -(-self.rows // batch_size) if self.rows else self.config.micro_batches or 1
        shape = StepShape(
            batch_size=batch_size,
            seq_len=self.seq_len,
            micro_batches=micro_batches,
            recompute=recompute,
        )
        stages = [self._plan_stage(mesh, shape) for mesh in self.mesh.stages()]
        return max(stages, key=lambda plan: plan.arrays)

    def _plan_stage(self, mesh: Mesh, shape: StepShape) -> MemoryPlan:
        ledger, tokens = Ledger(), shape.batch_size * shape.seq_len
        groups = parameter_groups(self.config)
        backend = ledger.in_place_of(self.backend)
        own = mesh.of_one_replica() if self.config.local_steps else mesh
        model = model_for(self.model, backend, groups, own, self.additions)
        for_parameters = ledger.take()

        optimizer = Optimizer(model, self.config, tokens)
        if self.config.local_steps:
            OuterOptimizer(model, mesh.data, self.config)
        if mesh.data.size > 1 and (
            self.config.local_steps or self.config.reduce_dtype != "float32"
        ):
            ledger.zeros((sum(len(x.grads) for x in model.parameters.trained),), "bfloat16")
        for_optimizer = ledger.take()

        step_for(model, optimizer, shape)
        if backend.library_attention:
            width = self.model.n_head * self.model.head_dim // mesh.tensor.size
            ledger.zeros((_LIBRARY_ATTENTION_ARRAYS, tokens, width), backend.dtype)
        for_activations = ledger.take()

        if self.sample_window:
            Decoder(model, 1, self.sample_window)
        if self.scored_tokens:
            model.for_inference(self.scored_tokens, 1)

        # The ids of two steps are held at once, with a mask of one, and a checksum of each row.
        # With local steps, those of two rounds are.
        steps = 2 * (self.config.local_steps or 1)
        row_bytes = steps * 4 * (shape.seq_len + 1) + shape.seq_len + 128
        for_rows = shape.micro_batches * shape.batch_size * row_bytes if backend.is_on_host else 0
        return MemoryPlan(for_parameters, for_optimizer, for_activations, ledger.take(), for_rows)

    def keeping_rounded_if_it_fits(self, batch_size: int, budget: int) -> "MemoryPlanner":
        """Frozen weights are rounded to integers only once, where there is ample room for that."""
        if self.backend.products == "float" or self.config.recompute != "none":
            return self
        additions = dataclasses.replace(self.additions, keeps_rounded=True)
        keeping = dataclasses.replace(self, additions=additions)
        return keeping if keeping.plan(batch_size, "none").total <= budget * 3 // 4 else self

    def largest_batch(self, choices: list[int], recompute: Recompute, budget: int) -> int | None:
        """The largest of the rising `choices` that fits in `budget` bytes."""
        fitting = bisect.bisect(choices, budget, key=lambda n: self.plan(n, recompute).total)
        return choices[fitting - 1] if fitting else None

    def _fitting_flags(self, rows: int, recompute: Recompute, budget: int) -> str | None:
        """Flags that fit a data-parallel rank's `rows` in `budget`, recomputing the least."""
        modes = get_args(Recompute)
        planner = dataclasses.replace(self, rows=rows)
        tokens = rows * self.mesh.data.size * self.seq_len // self.sides
        for mode in modes[modes.index(recompute) :]:
            if batch_size := planner.largest_batch(divisors(rows), mode, budget):
                flags = f"--batch-size {batch_size} --total-batch-size {tokens}"
                return flags if mode == "none" else f"{flags} --recompute {mode}"
        return None

    def remedy(self, rows: int, recompute: Recompute, budget: int) -> str:
        """What to change, for a run that does not fit in `budget`."""
        if flags := self._fitting_flags(rows, recompute, budget):
            return f"The same training fits with {flags}"
        if self.mesh.data.size > 1 and not self.config.zero:
            sharded = dataclasses.replace(self, config=dataclasses.replace(self.config, zero=1))
            if flags := sharded._fitting_flags(rows, recompute, budget):
                return f"The same training fits with {flags} --zero 1"
        if dataclasses.replace(self, rows=1).largest_batch([1], "block", budget):
            return "The token ids of one step take too much of it: lower --total-batch-size"
        if self.is_pretrained and not self.config.lora_rank:
            config = dataclasses.replace(self.config, lora_rank=USUAL_RANK, optimizer="adamw")
            lora = Lora(USUAL_RANK, USUAL_RANK, peft.parts_named([], self.model))
            additions = dataclasses.replace(self.additions, lora=lora)
            adapted = dataclasses.replace(self, config=config, additions=additions)
            flags = adapted._fitting_flags(rows, recompute, budget)
            advice = f"LoRA needs less: --lora-rank {USUAL_RANK}"
            if flags:
                return f"{advice} {flags} fits"
            return f"{advice}. {adapted.remedy(rows, recompute, budget)}"
        if self.config.lora_rank or self.config.freeze:
            for dtype in get_args(FrozenDType):
                additions = dataclasses.replace(self.additions, frozen_dtype=dtype)
                narrower = dataclasses.replace(self, additions=additions)
                if flags := narrower._fitting_flags(rows, recompute, budget):
                    return f"It fits with --frozen-dtype {dtype} {flags}"
        shorter = self
        while shorter.seq_len > 16:
            length = shorter.seq_len // 2
            window = min(self.sample_window, length)
            shorter = dataclasses.replace(self, seq_len=length, sample_window=window)
            if shorter.largest_batch([1], "block", budget):
                seq_len = length // self.sides
                return f"It fits with --seq-len {seq_len} --batch-size 1 --recompute block"
        plan = self.plan(1, "block")
        state = gigabytes(plan.parameters + plan.optimizer + plan.reserve)
        return (
            f"No batch would fit, as {state} is needed before any: choose a smaller --model, or "
            "divide it over more ranks with --tensor-parallel or --pipeline-parallel"
        )
