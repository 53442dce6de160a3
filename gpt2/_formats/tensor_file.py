"""Reading safetensors files whose names and shapes have been checked first."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.choice import numpy_type
from gpt2._io.files import reading, refuse_lfs_pointer
from gpt2.errors import UserError

_READ_ELEMENTS = 1 << 20


def as_float32(values: NDArray[Any], name: str, path: Path) -> NDArray[Any]:
    """A stored tensor in fp32. Refuses NaN and infinity."""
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


def metadata_of(path: Path) -> dict[str, str]:
    return _open(path).metadata() or {}


class TensorFiles:
    """The tensors of some safetensors files, by the names that `rename` gives them."""

    def __init__(self, paths: Iterable[Path], rename: Callable[[str], str] = str) -> None:
        self._files = {path: _open(path) for path in paths}
        self._places = {
            rename(name): (path, name)
            for path, file in self._files.items()
            for name in file.keys()  # noqa: SIM118
        }
        self.names = self._places.keys()

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuse the files unless they hold this tensor, as floats and in this shape."""
        if name not in self._places:
            path, *others = self._files
            raise UserError(f"{path.parent if others else path} lacks the tensor {name}")
        path, stored_name = self._places[name]
        header = self._files[path].get_slice(stored_name)
        if (found := tuple(header.get_shape())) != shape:
            raise UserError(f"{name} in {path} has shape {found}, but the model needs {shape}")
        if header.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise UserError(f"{name} in {path} is {header.get_dtype()}, not fp32, fp16 or bf16")
        if header.get_dtype() == "BF16":
            numpy_type("bfloat16")  # which registers that type with NumPy, for safetensors

    def read(self, name: str) -> NDArray[Any]:
        """A tensor that has passed `require`, in fp32."""
        path, stored_name = self._places[name]
        stored = self._files[path].get_slice(stored_name)
        values = np.empty(stored.get_shape(), np.float32)
        size = max(_READ_ELEMENTS // values[0].size, 1)
        for start in range(0, len(values), size):  # so that no second copy is ever whole
            rows = slice(start, min(start + size, len(values)))
            values[rows] = as_float32(stored[rows], name, path)
        return values
