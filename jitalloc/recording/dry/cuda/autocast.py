"""CUDA's autocast, for meta tensors.

PyTorch's own kernels cast only CUDA tensors, so these replace them. The state is still PyTorch's,
which is how checkpointing can save and restore it.
"""

from collections.abc import Callable
from typing import Any

import torch

from jitalloc.recording.dry import hooks
from jitalloc.recording.dry.calls import Call, describe
from jitalloc.recording.dry.patches import Patches
from jitalloc.recording.dry.storages import tensors_in

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Autocast:
    def __init__(self) -> None:
        self._weights: dict[int, tuple[Any, Any]] = {}
        """By its `id`, each weight that has been cast, and the cast."""

    def install(self, patches: Patches) -> None:
        patches.callback(self._weights.clear)
        patches.enter_context(hooks.registered(self._kernels(), "AutocastCUDA"))
        patches.enter_context(hooks.with_autocast_key())  # which meta tensors lack
        patches.wrap(torch, "clear_autocast_cache", self._clear)

    def _clear(self, original: Callable[[], None]) -> None:
        self._weights.clear()
        original()

    def _kernels(self) -> dict[str, Callable[..., Any]]:
        rules = {
            "LOWER_PRECISION_FP": self._lower,
            "FP32": self._widen,
            "FP32_SET_OPT_DTYPE": _widen_result,
            "PROMOTE": self._promote,
        }
        return {
            name: _kernel(name, rule)
            for listed, rule in rules.items()
            for name in hooks.autocast_list(listed)
        }

    def _lower(self, call: Call) -> _Arguments:
        return self._cast_all(call, torch.get_autocast_dtype("cuda"))

    def _widen(self, call: Call) -> _Arguments:
        return self._cast_all(call, torch.float32)

    def _promote(self, call: Call) -> _Arguments:
        wide = any(_is_eligible(each) and each.dtype == torch.float32 for each in call.inputs)
        return self._widen(call) if wide else self._lower(call)

    def _cast_all(self, call: Call, dtype: Any) -> _Arguments:
        # Last to first, which is how GCC evaluates the arguments of the C++ kernels.
        return tuple([self._cast(each, dtype) for each in call.args[::-1]][::-1]), call.kwargs

    def _cast(self, value: Any, dtype: Any) -> Any:
        if isinstance(value, list) and tensors_in(value):
            return [self._cast(item, dtype) for item in value]
        if not _is_eligible(value) or value.dtype == dtype:
            return value
        is_weight = value.requires_grad and value.is_leaf and not hooks.is_view(value)
        caching = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if not (is_weight and caching and value.dtype == torch.float32):
            return value.to(dtype)
        if id(value) not in self._weights or self._weights[id(value)][1].dtype != dtype:
            self._weights[id(value)] = value, value.to(dtype)
        return self._weights[id(value)][1]


def _is_eligible(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.is_meta and value.is_floating_point() and value.dtype != torch.float64


def _widen_result(call: Call) -> _Arguments:
    if not _is_eligible(call.args[0]) or call.argument("dtype") is not None:
        return call.args, call.kwargs
    given = call.args[: call.operator.parameters.index("dtype")]
    return given, {**call.kwargs, "dtype": torch.float32}


def _kernel(name: str, rule: Callable[[Call], _Arguments]) -> Callable[..., Any]:
    function = hooks.operator(name)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with hooks.without_autocast_key():
            cast_args, cast_kwargs = rule(Call(describe(function), args, kwargs))
            return function(*cast_args, **cast_kwargs)

    return kernel
