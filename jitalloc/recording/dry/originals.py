"""Restores a model that was built before the dry run and moved to the GPU inside it."""

import weakref
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from jitalloc.recording.dry import hooks
from jitalloc.recording.dry.host import predates_dry_run
from jitalloc.recording.dry.patches import Patches


class Originals:
    """It holds no model or parameter, so the program can still free them."""

    def __init__(self) -> None:
        self._parameters = WeakTensorKeyDictionary()
        self._buffers: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        patches.callback(self._restore)
        patches.wrap(*hooks.CONVERT_MODULE, self._convert)

    def _convert(self, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        with hooks.without_function_modes():
            for parameter in filter(_is_original, module.parameters(recurse=False)):
                gradient = None if parameter.grad is None else parameter.grad.detach()
                self._parameters.setdefault(parameter, (parameter.detach(), gradient))
            for name, buffer in module.named_buffers(recurse=False):
                if _is_original(buffer):
                    self._buffers.setdefault(module, {}).setdefault(name, buffer)
        return original(module, *args, **kwargs)

    def _restore(self) -> None:
        for parameter, (data, gradient) in list(self._parameters.items()):
            hooks.set_contents(parameter, data)
            parameter.grad = gradient
        for module, buffers in list(self._buffers.items()):
            for name, buffer in buffers.items():
                setattr(module, name, buffer)


def _is_original(tensor: Any) -> bool:
    return tensor.is_cpu and not torch.nn.parameter.is_lazy(tensor) and predates_dry_run(tensor)
