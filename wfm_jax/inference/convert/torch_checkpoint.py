"""Reading of `torch.save` files, without PyTorch and without executing any code from them."""

import collections
import os
import pickle
import zipfile
from typing import Any

import numpy as np

from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits

_DTYPE_BY_STORAGE_CLASS = {
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "HalfStorage": "<f2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
}


def _rebuild_tensor(
    storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: Any
) -> np.ndarray:
    """Return a view of `storage`, with `offset` and `strides` in elements."""
    item_size = storage.itemsize
    byte_strides = [stride * item_size for stride in strides]
    # The constructor, unlike `as_strided`, checks that the view lies within its buffer.
    view = np.ndarray(shape, storage.dtype, storage, offset * item_size, byte_strides)
    if view.size > storage.size:
        raise ValueError("a tensor is larger than its storage")
    return view


class _TensorUnpickler(pickle.Unpickler):
    """Unpickles tensors and dictionaries, and rejects every other global."""

    def __init__(self, archive: zipfile.ZipFile, member_prefix: str) -> None:
        super().__init__(archive.open(f"{member_prefix}data.pkl"))
        self._archive = archive
        self._member_prefix = member_prefix

    def find_class(self, module: str, name: str, /) -> Any:
        # A pickle can set attributes on what this returns, so functions are wrapped anew each time.
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _rebuild_tensor(*arguments)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _DTYPE_BY_STORAGE_CLASS:
                return _DTYPE_BY_STORAGE_CLASS[name]
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is not a tensor")

    def persistent_load(self, pid: Any, /) -> np.ndarray:
        _, dtype, storage_key, *_ = pid
        if dtype not in _DTYPE_BY_STORAGE_CLASS.values():
            raise pickle.UnpicklingError("it has a storage of an unknown type")
        return np.frombuffer(self._archive.read(f"{self._member_prefix}data/{storage_key}"), dtype)


def read_state_dict(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Return the tensors of the PyTorch checkpoint at `path`, by name.

    The prefix `module.`, which PyTorch's data parallelism adds, is removed from each name.

    Raises:
        InputError: If the file is missing, is corrupt or holds anything other than tensors.
    """
    if not os.path.isfile(path):
        raise InputError(f"{path} is not a file. Check the path.")
    with limits.open_zip(path) as archive:
        try:
            (pickle_name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
            checkpoint = _TensorUnpickler(archive, pickle_name.removesuffix("data.pkl")).load()
            state_dict = checkpoint.get("state_dict", checkpoint)
            return {
                name.removeprefix("module."): tensor.copy() for name, tensor in state_dict.items()
            }
        except Exception as error:  # a corrupt pickle can raise any exception
            raise InputError(
                f"{path} is not a plain state_dict ({error}). "
                "Save one with torch.save(model.state_dict(), path)."
            ) from None
