"""CUDA's side of the operators whose C++ code chooses a kernel by the device."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from jitalloc.recording.dry import hooks
from jitalloc.recording.dry.cuda.scratch import HALVES, round_up
from jitalloc.recording.dry.log import refusal
from jitalloc.recording.dry.patches import Patches

_FLASH = hooks.operator("_scaled_dot_product_flash_attention")
_EFFICIENT = hooks.operator("_scaled_dot_product_efficient_attention")
_MATH = hooks.operator("_scaled_dot_product_attention_math")
_ALIGNMENT = 8
"""In elements: of a head for flash attention, and of a mask's rows for the efficient kernel."""


def _run_original(name: str, *args: Any, **kwargs: Any) -> Any:
    return hooks.run_composite(hooks.operator(name), *args, **kwargs)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The first of flash, efficient and plain attention that is enabled and takes the inputs."""
    inputs, backends = (query, key, value), torch.backends.cuda
    fusable = all(
        each.dim() == 4 and each.stride(-1) == 1 and each.shape[0] == query.shape[0]
        for each in inputs
    )
    same_heads = fusable and query.shape[1] == key.shape[1] == value.shape[1]
    may_flash = fusable and attn_mask is None and (same_heads or enable_gqa)
    if may_flash and backends.flash_sdp_enabled() and _suits_flash(query, key, value, is_causal):
        return _flash(query, key, value, dropout_p, is_causal, scale)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
    if same_heads and backends.mem_efficient_sdp_enabled() and _suits_efficient(query, value):
        if attn_mask is not None:
            attn_mask = _aligned(attn_mask).expand(*query.shape[:3], key.shape[2])
        for_backward = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        return _EFFICIENT(*inputs, attn_mask, for_backward, dropout_p, is_causal, scale=scale)[0]
    if not backends.math_sdp_enabled():
        raise refusal("no attention kernel that is enabled and modelled takes these inputs")
    return _MATH(*inputs, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _suits_flash(query: Any, key: Any, value: Any, is_causal: bool) -> bool:
    if is_causal and query.shape[2] != key.shape[2]:
        return False
    return query.dtype in HALVES and query.shape[3] == value.shape[3] <= 256


def _suits_efficient(query: Any, value: Any) -> bool:
    in_whole_vectors = not any(each.shape[3] * each.element_size() % 16 for each in (query, value))
    return query.dtype in (*HALVES, torch.float32) and in_whole_vectors


def _flash(
    query: Any, key: Any, value: Any, dropout_p: float, is_causal: bool, scale: float | None
) -> Any:
    width = query.shape[3]
    if width % _ALIGNMENT == 0:
        return _FLASH(query, key, value, dropout_p, is_causal, scale=scale)[0]
    padded = [pad(each, (0, round_up(width, _ALIGNMENT) - width)) for each in (query, key, value)]
    return _FLASH(*padded, dropout_p, is_causal, scale=scale)[0][..., :width]


def _aligned(mask: Any) -> Any:
    *strides, last = mask.stride()
    if last == 1 and not any(stride % _ALIGNMENT for stride in strides):
        return mask
    length = mask.shape[-1]
    return pad(mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]


def _dropout(source: Any, p: float, train: bool) -> Any:
    """One kernel, which keeps a boolean mask where other devices keep noise of the input's type."""
    if train and 0 < p < 1 and source.numel():
        return torch.native_dropout(source, p, train)[0]
    return _run_original("dropout", source, p, train)


def _linear(source: Any, weight: Any, bias: Any = None) -> Any:
    """If the bias cannot be fused, CUDA adds it in place. The meta device makes a new tensor."""
    if bias is None or source.dim() == 2 or source.is_contiguous():
        return _run_original("linear", source, weight, bias)
    return torch.matmul(source, weight.t()).add_(bias)


def _softmax(name: str) -> Callable[..., Any]:
    """Takes float16 to float32 with no converted copy of the input."""
    fused = hooks.operator(f"_{name}")

    def kernel(source: Any, dim: int, dtype: Any = None) -> Any:
        if (source.dtype, dtype) == (torch.float16, torch.float32):
            return fused(source, dim, True)
        return _run_original(f"{name}.int", source, dim, dtype)

    return kernel


class _FusedRmsNorm(torch.autograd.Function):
    """Keeps its input and one float for each row, where other devices keep each intermediate."""

    @staticmethod
    def forward(context: Any, source: Any, weight: Any, dims: int) -> Any:
        result = source.new_empty(source.shape)
        scales = source.new_empty(source.shape[:-dims], dtype=torch.float32)
        context.save_for_backward(source, weight, scales)
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, Any, None]:
        source, weight, _ = context.saved_tensors
        of_source, of_weight, _ = context.needs_input_grad
        return (
            source.new_empty(source.shape) if of_source else None,
            torch.empty_like(weight) if of_weight else None,
            None,
        )


def _rms_norm(source: Any, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
    if weight is not None and weight.dtype != source.dtype:
        return _run_original("rms_norm", source, shape, weight, eps)
    return _FusedRmsNorm.apply(source, weight, len(shape))


KERNELS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "dropout": _dropout,
    "linear": _linear,
    "softmax.int": _softmax("softmax"),
    "log_softmax.int": _softmax("log_softmax"),
    "rms_norm": _rms_norm,
}


def install(patches: Patches) -> None:
    patches.enter_context(hooks.registered(KERNELS, "AutogradMeta"))
