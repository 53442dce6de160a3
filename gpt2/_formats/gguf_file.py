"""Opening a GGUF file with the `gguf` package, and refusing one that is not a whole model."""

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from gpt2._formats.tensor_file import as_float32
from gpt2._io.files import reading, refuse_lfs_pointer
from gpt2.errors import UserError

_MOST_ENTRIES = 1 << 15  # tensors, or keys
_MOST_ITEMS = 1 << 20  # in one list, such as that of the tokens


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """The package's reader believes any count, and goes on past the end of the file."""

    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY.value:
            kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12).tobytes())
            if count > _MOST_ITEMS or kind == raw_type:
                raise ValueError(f"it claims a list of {count:,} items")
        return super()._get_field_parts(orig_offs, raw_type)


class GGUFFile:
    """A file's `keys` and `tensors`. It stays mapped, and `read` dequantises a tensor."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path), path.open("rb") as file:
            refuse_lfs_pointer(path, start := file.read(64).ljust(64))
        magic, version, *counts = struct.unpack_from("<4sIQQ", start)
        if magic != b"GGUF" or version not in (2, 3):
            raise UserError(f"{path} is not a little-endian GGUF file of version 2 or 3")
        try:
            if max(counts) > _MOST_ENTRIES:
                raise ValueError(f"it claims {max(counts):,} entries")
            reader = _Reader(path)
            self.keys = {name: field.contents() for name, field in reader.fields.items()}
        except EOFError as error:
            raise UserError(f"{path} is cut short: copy or download it again") from error
        except (ValueError, KeyError, IndexError, OverflowError) as error:
            raise UserError(
                f"the header of {path} is damaged, or too new for the gguf package ({error})"
            ) from error
        self.tensors = {tensor.name: tensor for tensor in reader.tensors}
        if self.keys.get("split.count", 1) > 1:
            raise UserError(
                f"{path} is one part of a split model: join the parts with "
                "`llama-gguf-split --merge FIRST_PART whole.gguf`"
            )
        if (kind := self.keys.get("general.type", "model")) != "model":
            raise UserError(f"{path} is of the type {kind}, and not a whole model")

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise UserError(f"{self.path} lacks the tensor {name}")
        return tuple(reversed(self.tensors[name].shape.tolist()))

    def type_of(self, name: str) -> str:
        return str(self.tensors[name].tensor_type.name)

    def read(self, name: str) -> NDArray[Any]:
        try:
            with np.errstate(all="ignore"):
                values = gguf.dequantize(self.tensors[name].data, self.tensors[name].tensor_type)
        except NotImplementedError as error:
            raise UserError(
                f"{name} in {self.path} is {self.type_of(name)}, which the gguf package cannot read"
            ) from error
        return as_float32(values, name, self.path)
