"""`torch.save` and `torch.load` in a dry run."""

import functools
import io
import pickle
from typing import Any

import torch

from jitalloc.recording.dry import hooks
from jitalloc.recording.dry.host import is_hollow
from jitalloc.recording.dry.log import Log
from jitalloc.recording.dry.patches import Patches
from jitalloc.recording.dry.storages import HOST, on_gpu

_SAVE = "torch.save was skipped for tensors that have no values, so that no checkpoint is replaced."


def install(patches: Patches, log: Log) -> None:
    patches.wrap(torch, "save", functools.partial(_save, log))
    patches.wrap(torch, "load", _load)


def _save(log: Log, original: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
    with hooks.without_function_modes():
        lacks_values = any(on_gpu(tensor) or is_hollow(tensor) for tensor in _pickled_tensors(obj))
    if lacks_values:
        log.note(_SAVE)
    else:
        original(obj, *args, **kwargs)


def _load(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Load to the host, and then move each storage that was meant for the GPU, once."""
    devices: dict[Any, str] = {}

    def keep_on_host(restore: Any, storage: Any, device: str) -> Any:
        if not device.startswith("cuda"):
            return restore(storage, device)
        devices[storage] = device
        return storage

    with Patches() as patches:
        patches.wrap(*hooks.RESTORE_LOCATION, keep_on_host)
        loaded = original(*args, **kwargs)

    @functools.cache
    def moved(storage: Any, dtype: Any) -> Any:
        return torch.empty(0, dtype=dtype, device=HOST).set_(storage).to(devices[storage])

    for tensor in _pickled_tensors(loaded) if devices else ():
        if tensor.layout == torch.strided and tensor.untyped_storage() in devices:
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            tensor.data = moved(tensor.untyped_storage(), tensor.dtype).as_strided(*layout)
    return loaded


class _TensorFinder(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.tensors: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        self.tensors.append(value)
        return 0


def _pickled_tensors(value: Any) -> list[Any]:
    """The tensors that pickling the value would reach, in that order."""
    finder = _TensorFinder()
    finder.dump(value)
    return finder.tensors
