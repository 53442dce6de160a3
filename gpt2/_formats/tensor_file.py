"""Reading safetensors files whose names and shapes have been checked first."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._io.files import reading, refuse_lfs_pointer
from gpt2.errors import UserError


def numpy_type(dtype: str) -> np.dtype[Any]:
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401  (slow; it teaches NumPy, and so safetensors, that name)
    return np.dtype(dtype)


def as_float32(values: NDArray[Any], name: str, path: Path) -> NDArray[Any]:
    """A stored tensor in fp32."""
    with np.errstate(all="ignore"):
        values = np.asarray(values, np.float32)
    if not np.isfinite(values).all():
        raise UserError(f"{name} in {path} holds NaN or infinity: the file is damaged")
    return values


def for_storing(values: NDArray[Any], name: str, dtype: str) -> NDArray[Any]:
    """An fp32 tensor in the type to store, rounded to nearest and contiguous."""
    with np.errstate(over="ignore"):
        stored = np.ascontiguousarray(values, numpy_type(dtype))
    if not np.isfinite(stored).all():
        raise UserError(f"{name} has values too large for {dtype}: use --dtype float32")
    return stored


def _open(path: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    with reading(path):
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
        try:
            return safe_open(path, "numpy")
        except SafetensorError as error:
            raise UserError(
                f"{path} is not a whole safetensors file ({error}): copy or download it again"
            ) from error


def open_tensors(
    paths: Iterable[Path], shapes: Mapping[str, tuple[int, ...]], optional_prefix: str = ""
) -> Callable[[str], NDArray[Any]]:
    """A function that reads any tensor of `shapes` as fp32. The files may hold others too."""
    files = {path: _open(path) for path in paths}
    stored = {
        name.removeprefix(optional_prefix): (path, name)
        for path, file in files.items()
        for name in file.keys()  # noqa: SIM118
    }
    for name, shape in shapes.items():
        if name not in stored:
            path, *others = files
            raise UserError(f"{path.parent if others else path} lacks the tensor {name}")
        path, full_name = stored[name]
        header = files[path].get_slice(full_name)
        if (found := tuple(header.get_shape())) != shape:
            raise UserError(f"{name} in {path} has shape {found}, but the model needs {shape}")
        if header.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise UserError(f"{name} in {path} is {header.get_dtype()}, not fp32, fp16 or bf16")
        if header.get_dtype() == "BF16":
            numpy_type("bfloat16")

    def read(name: str) -> NDArray[Any]:
        path, full_name = stored[name]
        return as_float32(files[path].get_tensor(full_name), name, path)

    return read
