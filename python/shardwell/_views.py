"""Describes other libraries' memory for the native client, and wraps results as their tensors."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _native
from .errors import InvalidArgumentError

HOST = -1
UNKNOWN_DEVICE = -2
# These are converted into each other.
FLOATS = frozenset(["float32", "bfloat16", "float16"])
_DLPACK_HOST_DEVICES = (1, 3)
_DLPACK_CUDA_DEVICES = (2, 13)
_LEGACY_STREAM = 1


class View(NamedTuple):
    """A strided tensor in memory that `owner` keeps alive. Strides are in bytes."""

    owner: object
    address: int
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    device: int = HOST
    stream: int = 0
    library: str = ""

    def narrow(self, dim: int, start: int, length: int) -> "View":
        shape = [*self.shape[:dim], length, *self.shape[dim + 1 :]]
        return self._replace(address=self.address + start * self.strides[dim], shape=shape)


def view_at(address: int, size: int) -> View:
    """Bytes at a bare address, on the host or a GPU."""
    return View(None, address, "uint8", [size], [1], UNKNOWN_DEVICE)


def is_torch(value: object) -> bool:
    # A program that has not imported torch has none of its tensors.
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def view_of(value: Any, *, writable: bool = False) -> View:
    """Describes a torch tensor, a NumPy array, or any buffer or DLPack object."""
    if is_torch(value):
        return _torch_view(value, writable)
    if isinstance(value, View):
        return value
    import numpy

    if isinstance(value, numpy.ndarray | numpy.generic):
        return _numpy_view(value, writable)
    try:
        buffer = memoryview(value)
    except (TypeError, BufferError, ValueError):
        if not hasattr(value, "__dlpack__"):
            raise TypeError(f"expected a tensor, an array or a buffer, not {type(value).__name__}") from None
        return _dlpack_view(value, writable)
    return _numpy_view(numpy.asarray(buffer), writable)._replace(library="")


def bytes_of(value: Any, *, writable: bool = False) -> View:
    """Like `view_of`, for a value whose element type does not matter."""
    view = view_of(value, writable=writable)
    size = view.owner.element_size() if view.library == "torch" else getattr(view.owner, "itemsize", None)  # type: ignore[attr-defined]
    if size is None:
        return view
    return view._replace(dtype="uint8", shape=[*view.shape, size], strides=[*view.strides, 1])


def _numpy_view(value: Any, writable: bool) -> View:
    import numpy

    # Touching `numpy.ma` would import it, which takes longer than copying a gigabyte.
    masked = "numpy.ma" in sys.modules and isinstance(value, numpy.ma.MaskedArray)
    if masked or value.dtype.hasobject:
        raise InvalidArgumentError("masked arrays and arrays of Python objects cannot be stored or filled")
    if writable and not value.flags.writeable:
        raise InvalidArgumentError("the target is read-only")
    array = numpy.asarray(value)
    # The name would hide the byte order; with it spelled out, a tensor call refuses the array.
    dtype = array.dtype.name if array.dtype.isnative else array.dtype.str
    return View(
        array, array.__array_interface__["data"][0], dtype, array.shape, array.strides, library="numpy"
    )


def _torch_view(tensor: Any, writable: bool) -> View:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise InvalidArgumentError("sparse, nested and quantized tensors are not supported")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise InvalidArgumentError(f"tensors on {tensor.device} are not supported; use cpu or cuda")
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            raise InvalidArgumentError("the target is a lazily conjugated or negated view")
        tensor = tensor.resolve_conj().resolve_neg()
    size, shape, strides = tensor.element_size(), tuple(tensor.shape), tensor.stride()
    if 0 not in shape:
        last = tensor.storage_offset() + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
        # Wrappers such as DTensor have no memory of their own, and FSDP frees a parameter's between uses.
        if tensor.data_ptr() == 0 or tensor.untyped_storage().nbytes() < (last + 1) * size:
            raise InvalidArgumentError(f"this {type(tensor).__name__} has no memory of its own")
    device, stream = HOST, 0
    if tensor.is_cuda:
        device, stream = tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream
    dtype = str(tensor.dtype).removeprefix("torch.")
    return View(tensor, tensor.data_ptr(), dtype, shape, [s * size for s in strides], device, stream, "torch")


def _dlpack_view(value: Any, writable: bool) -> View:
    kind, ordinal = value.__dlpack_device__()
    on_gpu = kind in _DLPACK_CUDA_DEVICES
    if not on_gpu and kind not in _DLPACK_HOST_DEVICES:
        raise InvalidArgumentError(f"DLPack device type {int(kind)} is not supported; use the CPU or CUDA")
    # The producer orders its work before the stream that we name, and the copy waits for that stream.
    stream = {"stream": _LEGACY_STREAM} if on_gpu else {}
    try:
        capsule = value.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:
        capsule = value.__dlpack__(**stream)
    address, dtype, shape, strides, may_write = _native.describe_dlpack(capsule)
    if writable and not may_write:
        raise InvalidArgumentError("the target is read-only")
    return View(capsule, address, dtype, shape, strides, ordinal if on_gpu else HOST, _LEGACY_STREAM)


def torch_dtype(name: str) -> Any:
    if (dtype := getattr(sys.modules["torch"], name, None)) is None:
        raise InvalidArgumentError(f"this torch has no dtype {name}")
    return dtype


def wrap(buffer: Any, dtype: str, shape: Sequence[int], library: str, offset: int = 0) -> Any:
    """A tensor of `library` that shares the buffer's bytes from `offset` on."""
    if library == "torch":
        import torch

        if 0 in shape:
            return torch.empty(shape, dtype=torch_dtype(dtype), device="cpu")
        return torch.frombuffer(buffer, dtype=torch_dtype(dtype), offset=offset).view(shape)
    import numpy

    if dtype.endswith(("_x2", "_x4")):
        raise InvalidArgumentError(f"NumPy has no packed type like {dtype}; ask for torch")
    if dtype.startswith(("bfloat", "float8")):
        # Importing it teaches NumPy these names.
        with contextlib.suppress(ImportError):
            import ml_dtypes  # noqa: F401
    try:
        return numpy.frombuffer(buffer, dtype, offset=offset).reshape(shape)
    except TypeError:
        raise InvalidArgumentError(f"NumPy has no {dtype}; install ml_dtypes, or ask for torch") from None
