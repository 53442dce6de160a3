"""Choosing the kernels. torch, Triton and Numba are imported only once they have been chosen."""

import logging
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from types import ModuleType
from typing import Any, cast, get_args

from numpy.typing import NDArray

import kernels_ref
from gpt2._backend import hardware, tile_store
from gpt2._backend.interface import Array, Kernels, SideBySide
from gpt2._settings import DType, KernelChoice
from gpt2.errors import DivergedError, UserError, require_library
from kernels_ref._support.blocks import numpy_type as numpy_type  # for the files' tensors too
from kernels_ref._support.blocks import side_by_side

log = logging.getLogger(__name__)

ITEMSIZES = {"bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "float64": 8}

_NO_GPU = "no NVIDIA or AMD GPU was found"
_INSTALL = {
    "NVIDIA": "run `pip install torch`",
    "AMD": "install torch's ROCm build, as pytorch.org/get-started describes",
}


@dataclass(frozen=True)
class Backend:
    """A set of kernels, the device that they run on, and the type that they compute in."""

    kernels: Kernels
    name: str  # "triton", "cpu" or "numpy"
    device: str  # in words
    dtype: str  # the type of activations, and of the weights that they are multiplied by
    peak_flops: float | None = None
    max_head_size: int | None = None
    max_width: int | None = None
    library_attention: bool = False  # whether attention is PyTorch's, which allocates temporaries
    gpu: str | None = None  # tells it from the machine's other GPUs; None on a CPU
    is_on_host: bool = False  # whether its arrays are in main memory
    side_by_side: SideBySide | None = None  # only the twins have it
    is_untuned: bool = False  # whether `gpt2 tune` has yet to run on this kind of GPU
    lacks_a_gpu: bool = False  # whether one was looked for, and the machine has none
    uses_graphs: bool = True  # whether a GPU replays its launches as graphs
    is_fp16_by_default: bool = False  # as on a card with no bf16, if no type was asked for
    products: str = "float"  # or "int16" or "int8": what a training step's linear layers take
    head_backward: str = "float"  # the same for the way back from the logits, which needs 12 bits

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def full_dtype(self) -> str:
        """The type of statistics, gradients, master weights and moments. Only tests use fp64."""
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def settings(self) -> dict[str, str]:
        """The flags that ask for this backend."""
        return {"kernels": self.name, "dtype": self.dtype, "products": self.products}

    def with_range_for(self, outgrows_fp16: bool) -> "Backend":
        """This backend, or the same in fp32 for a model whose activations fp16 cannot hold."""
        if not (outgrows_fp16 and self.is_fp16_by_default):
            return self
        log.info("This model's activations outgrow float16, so it computes in float32.")
        return replace(self, dtype="float32", peak_flops=None, is_fp16_by_default=False)

    def rounding(self, products: str) -> AbstractContextManager[None]:
        """A block within which the linear layers take these products."""
        if self.products == "float":
            return nullcontext()
        from kernels_cpu._support.integer_product import rounding

        return rounding(products)

    def seconds_compiling(self) -> float:
        """How long this process has spent on kernels that a later one will find compiled."""
        if self.name == "cpu":
            from kernels_cpu._support.compiler import durations

            return sum(durations)
        return float(cast(Any, self.kernels).seconds_compiling) if self.gpu else 0.0

    def logits_error(self) -> DivergedError:
        """The error for logits that are not finite."""
        cause = "its training diverged"
        if self.dtype == "float16":
            cause = "float16 may be too narrow for it, so pass --dtype float32"
        return DivergedError(f"the model's logits are not finite: {cause}")

    def copy_of(self, values: NDArray[Any], dtype: str) -> Array:
        """A new array on the device, with these host values rounded to `dtype`."""
        array = self.kernels.zeros(values.shape, dtype)
        self.kernels.upload(array, values)
        return array

    def free_bytes(self) -> int:
        """How much is free of the memory that arrays live in."""
        on_device = self.kernels.free_bytes()
        return hardware.free_host_bytes() if on_device is None else on_device

    def check_sizes(self, head_size: int, width: int) -> None:
        """Refuse a model that these kernels cannot run."""
        for what, size, limit, remedy in (
            ("head sizes", head_size, self.max_head_size, "raise --n-head or set --head-size"),
            ("widths", width, self.max_width, "lower --n-embd"),
        ):
            if limit is not None and size > limit:
                raise UserError(
                    f"the {self.name} kernels take {what} up to {limit}, not {size}: "
                    f"{remedy}, or use --kernels numpy"
                )


def numpy_backend(dtype: str = "float32") -> Backend:
    """The twins, in "float32" or "float64"."""
    kernels = cast(Kernels, kernels_ref)
    return Backend(kernels, "numpy", "the CPU", dtype, is_on_host=True, side_by_side=side_by_side)


def triton_backend(dtype: str, device: str) -> Backend:
    """The Triton kernels, on whatever Triton's driver or interpreter provides."""
    from gpt2._backend.guard import GuardedKernels
    from kernels_triton._support import MAX_HEAD_SIZE, MAX_WIDTH

    peak = None if dtype == "float32" else hardware.peak_flops(device)
    kernels = cast(Kernels, GuardedKernels())
    return Backend(kernels, "triton", device, dtype, peak, MAX_HEAD_SIZE, MAX_WIDTH)


def triton_tuner() -> ModuleType:
    """The module that times tiles."""
    from kernels_triton._tuning import tuner

    return tuner


def select_backend(
    kernels: KernelChoice = "auto",
    *,
    dtype: DType | None = None,
    tf32: bool = False,
    require_gpu: bool = False,
    local_rank: int | None = None,
    trains: bool = False,
    on_a_cpu: tuple[KernelChoice, DType] | None = None,
) -> Backend:
    """The best backend that `kernels` allows. A fallback is announced, with its remedy.

    `local_rank` picks among a machine's GPUs. Only a backend that `trains` takes bf16 on a CPU
    unasked. `on_a_cpu` has the kernels and the type of a resumed run that was on a CPU.
    """
    if kernels not in get_args(KernelChoice) or dtype not in (None, *get_args(DType)):
        raise UserError(f"there are no {kernels} kernels in {dtype or 'any type'}")
    if kernels == "triton" and _interpreting():
        if require_gpu:
            raise UserError("--require-gpu cannot be met while TRITON_INTERPRET is set: unset it")
        require_library("TRITON_INTERPRET", "torch", "triton")
        return triton_backend(dtype or "float32", "Triton's CPU interpreter")

    obstacle = None
    if kernels in ("cpu", "numpy"):
        if require_gpu:
            raise UserError(f"--kernels {kernels} runs on the CPU: drop it, or drop --require-gpu")
    elif (obstacle := _gpu_obstacle()) is not None:
        if require_gpu:
            raise UserError(f"a GPU is required, but {obstacle}")
    elif on_a_cpu is not None and kernels == "auto" and not require_gpu:
        log.info("This run was last on a CPU, and stays there. --kernels triton uses the GPU.")
    else:
        from gpt2._backend.guard import explaining_failures

        with explaining_failures("setting up Triton"):
            return _gpu_backend(dtype, tf32, local_rank)

    if on_a_cpu is not None:
        dtype = dtype or on_a_cpu[1]
        if kernels not in ("cpu", "numpy"):
            kernels = on_a_cpu[0]
            if kernels == "numpy" and find_spec("numba"):
                log.info("This run keeps its NumPy kernels. --kernels cpu would be faster.")
    compiled = None if kernels == "numpy" else _compiled_backend(dtype, trains)
    backend = compiled or numpy_backend()
    if obstacle == _NO_GPU and (trains or kernels == "auto"):  # a run's first lines say so
        backend = replace(backend, lacks_a_gpu=True)
    elif obstacle is not None:
        log.info("This runs on the CPU: %s.", obstacle)
    if dtype not in (None, backend.dtype):
        log.info("These kernels have no fast %s, so this run computes in %s.", dtype, backend.dtype)
    return backend


def _compiled_backend(dtype: str | None, trains: bool) -> Backend | None:
    """The kernels that Numba compiles for this CPU, if they work here."""
    if not find_spec("numba"):
        return None
    try:
        import kernels_cpu
        from kernels_cpu import _tiles
        from kernels_cpu._support.product import is_tile_right

        if dtype not in ("float32", "bfloat16"):
            dtype = "bfloat16" if trains and _tiles.is_bfloat16_faster() else "float32"
        elif dtype == "bfloat16" and trains and not _tiles.is_bfloat16_faster():
            log.info("This CPU has no fast bfloat16, so --dtype float32 would train sooner.")
        if dtype == "bfloat16" and not is_tile_right(dtype):
            log.warning(
                "This CPU's bfloat16 products came out wrong, so float32 takes their place."
            )
            dtype = "float32"
        if dtype == "float32" and not is_tile_right(dtype):
            raise ArithmeticError("a matrix product came out wrong")
    except Exception as error:  # a Numba that does not suit this NumPy may fail in any way
        log.warning(
            "The compiled CPU kernels cannot run, so NumPy takes over (%s: %s). "
            "`pip install --upgrade numba` may mend that.",
            type(error).__name__,
            str(error).strip().partition("\n")[0],
        )
        return None
    device = f"{_tiles.processor.name()}, with the {_tiles.for_type(dtype).name} tile"
    return Backend(cast(Kernels, kernels_cpu), "cpu", device, dtype, is_on_host=True)


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _gpu_obstacle() -> str | None:
    """Why Triton cannot run on a GPU here, or None if it can."""
    vendor = hardware.gpu_vendor()
    if vendor is None:
        return _NO_GPU
    if _interpreting():
        return "TRITON_INTERPRET is set, which keeps Triton off the GPU; unset it"
    try:
        import torch
    except (ImportError, OSError) as error:
        return f"the {vendor} GPU needs torch ({error}); {_INSTALL[vendor]}"
    if not torch.cuda.is_available():
        if not (torch.version.cuda if vendor == "NVIDIA" else torch.version.hip):
            return (
                f"torch {torch.__version__} was not built for {vendor} GPUs; "
                "replace it with a build that was, as pytorch.org/get-started describes"
            )
        return "torch sees no GPU; check the driver's version and CUDA_VISIBLE_DEVICES"
    if not torch.version.hip and torch.cuda.get_device_capability() < (7, 5):
        return f"the {torch.cuda.get_device_name()} is too old; the kernels need a T4 or later"
    if not find_spec("triton"):
        if sys.platform == "win32":
            return "Triton is missing; use WSL2, or run `pip install triton-windows`"
        return f"Triton is missing; reinstall torch, which brings its own: {_INSTALL[vendor]}"
    return hardware.missing_build_tool()


def _gpu_backend(dtype: DType | None, tf32: bool, local_rank: int | None) -> Backend:
    import torch

    from kernels_triton._support import device, tiles

    gpu = "the only one in use"
    if local_rank is not None:  # a scheduler may show each rank only its own
        torch.cuda.set_device(index := local_rank % torch.cuda.device_count())
        masks = [os.environ.get(f"{kind}_VISIBLE_DEVICES") for kind in ("CUDA", "HIP", "ROCR")]
        gpu = f"{index} of {masks}, {torch.cuda.get_device_properties(index).uuid}"
    name = torch.cuda.get_device_name()
    is_old = not device.current().has_matrix_instructions
    if is_old:
        if dtype == "bfloat16":
            raise UserError(f"the {name} has no bfloat16: use --dtype float16")
        log.info("Triton has no matrix instructions on the %s, so attention is PyTorch's.", name)
    torch.backends.cuda.matmul.allow_tf32 = tf32
    tiles.use_measured(tile_store.load(name, tiles.fingerprint()))
    return replace(
        triton_backend(dtype or ("float16" if is_old else "bfloat16"), name),
        library_attention=is_old,
        gpu=gpu,
        is_untuned=not tile_store.path_for(name).exists(),
        is_fp16_by_default=is_old and dtype is None,
    )
