"""Ties a block of the log to each storage that stands for GPU memory.

Such a storage is on the meta device and carries a `GpuBlock` as an attribute, so the block dies
with it. A meta storage with no block is one that the program itself put on the meta device.
"""

from collections.abc import Iterable
from typing import Any

import torch

from jitalloc.recording.dry import hooks
from jitalloc.recording.dry.log import GPUS_A_NODE, NO_BLOCK, Form, Log, refusal
from jitalloc.recording.dry.modules import Name

HOST = torch.device("cpu")
META = torch.device("meta")
_GPUS = [torch.device("cuda", index) for index in range(GPUS_A_NODE)]


def gpu() -> Any:
    """The device that the GPU's tensors say they are on."""
    return _GPUS[Log.current.world.local_rank if Log.current else 0]


def require_own(index: int | None) -> None:
    if index is not None and 0 <= index != gpu().index:
        raise refusal(f"a dry run has one GPU, {gpu()}, so it cannot use cuda:{index}")


class GpuBlock:
    """The GPU memory of one storage."""

    def __init__(self, log: Log, size: int, form: Form) -> None:
        self.log, self.size, self.id, self._form = log, size, NO_BLOCK, form
        self.values: Any = None
        """A host storage with the contents, if they have been computed."""
        self.guessed = False
        """Whether `values` was computed from a guess."""
        self.routed = False
        """Whether `values` was computed from choices that were taken to be even."""
        self.default_guess: Any = None
        """The value to guess for unknown contents, where the usual guess would mislead."""
        self.successor: GpuBlock | None = None
        """A block that takes this one's place in the log, if this one dies now."""
        self.id = log.allocate(size, form=form)

    def resize(self, size: int) -> None:
        old = self.id, self.size
        self.id, self.size, self.values = self.log.allocate(size, form=self._form), size, None
        self.log.free(*old)

    def __del__(self) -> None:
        if self.successor is None:
            self.log.free(self.id, self.size)
        else:
            self.log.merge(self.successor.id, self.size, into=self.id)
            self.successor.id = self.id


def on_gpu(tensor: Any) -> bool:
    with hooks.without_function_modes():  # or a lazy parameter refuses to answer
        return tensor.is_meta and hasattr(hooks.storage_of(tensor), "dry_run_block")


def block_of(tensor: Any, log: Log) -> GpuBlock | None:
    """The tensor's block, if it is on the GPU.

    It logs a storage that has been resized, and one that an earlier dry run left on the GPU.
    """
    if not tensor.is_meta:
        return None
    storage = hooks.storage_of(tensor)
    block = getattr(storage, "dry_run_block", None)
    if block is None:
        return None
    if block.log is not log:
        return place(tensor, log)
    if block.size != storage.nbytes():
        block.resize(storage.nbytes())
    return block


def place(tensor: Any, log: Log) -> GpuBlock:
    """Put a meta tensor's storage on the GPU."""
    storage = hooks.storage_of(tensor)
    storage.dry_run_block = GpuBlock(log, storage.nbytes(), (tuple(tensor.shape), tensor.dtype))
    return storage.dry_run_block


def place_new(tensors: Iterable[Any], log: Log) -> list[GpuBlock]:
    """Put on the GPU those of the meta tensors that are not there yet."""
    return [place(each, log) for each in tensors if each.is_meta and not on_gpu(each)]


def resize_storage(original: Any, storage: Any, size: int) -> Any:
    """`UntypedStorage.resize_`, which is no operator, so that no mode sees it."""
    result = original(storage, size)
    if block := getattr(storage, "dry_run_block", None):
        block.resize(storage.nbytes())
    return result


def label(values: Iterable[Any], category: str, log: Log, owner: Name | None = None) -> None:
    """Give the category, and any owner, to the block of each GPU tensor among the values."""
    with hooks.without_function_modes():
        for tensor in tensors_in(*values):
            if block := block_of(tensor, log):
                log.label(block.id, category)
                if owner:
                    log.own(block.id, owner)


def tensors_in(*values: Any) -> list[Any]:
    """The tensors among an operator's arguments or results, which may be in lists."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int):
            found += tensors_in(*value)
    return found
