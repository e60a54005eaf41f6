"""The memory that CUDA's kernels and libraries take besides their results."""

import math
from collections.abc import Callable
from typing import Any

import torch

from jitalloc.recording.dry.calls import CONTIGUOUS_KERNELS, Call, is_channels_last
from jitalloc.recording.dry.log import Log
from jitalloc.units import MiB

HALVES = (torch.float16, torch.bfloat16)

_LT_WORKSPACE = MiB
_FLOAT = 4
_MATRIX_PRODUCTS = {"mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm"}
_BLAS = _MATRIX_PRODUCTS | {"mv", "addmv", "dot", "vdot"}
_CONVOLUTIONS = (
    "cuDNN's workspaces for convolutions are left out. Each lasts for one call and depends on the "
    "algorithm that cuDNN picks; real recordings have shown up to 116 MB."
)


class Scratch:
    def __init__(self, log: Log, workspace: int) -> None:
        self._log, self._workspace = log, workspace
        self._workspaces: dict[tuple[str, bool], int] = {}

    def take(self, call: Call, result: Any, backward: bool) -> None:
        """Log what the call's kernel allocates once it has its results, and frees as it ends."""
        log, family = self._log, call.operator.family
        sizes = _TEMPORARIES[family](call, result) if family in _TEMPORARIES else ()
        blocks = [(log.allocate(size, f"scratch of {family}"), size) for size in sizes]
        if family in _BLAS:
            self._keep("cuBLAS workspace", self._workspace, backward)
        if family in ("addmm", "_addmm_activation") and call.args[0].dim() == 1:
            self._keep("cuBLASLt workspace", _LT_WORKSPACE, backward)
        if family == "convolution":
            log.note(_CONVOLUTIONS)
        for block, _ in blocks:
            log.use(block, written=True)
        for block, size in reversed(blocks):
            log.free(block, size)

    def _keep(self, purpose: str, size: int, backward: bool) -> None:
        """Each thread keeps its own workspace for good, and backward runs on a second thread."""
        if (purpose, backward) not in self._workspaces:
            self._workspaces[purpose, backward] = self._log.allocate(size, purpose)
            self._log.label(self._workspaces[purpose, backward], "temporary")
        self._log.use(self._workspaces[purpose, backward], written=True)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _blas_copies(call: Call, result: Any) -> list[int]:
    first = 0 if call.operator.family in ("mm", "bmm") else 1
    return [matrix.nbytes for matrix in call.args[first : first + 2] if not _suits_blas(matrix)]


def _suits_blas(matrix: Any) -> bool:
    (rows, columns), (row_stride, column_stride) = matrix.shape[-2:], matrix.stride()[-2:]
    by_rows = column_stride == 1 and row_stride >= columns
    by_columns = row_stride == 1 and column_stride >= rows
    return by_rows or by_columns or matrix.is_contiguous()


def _contiguous_copies(call: Call, result: Any) -> list[int]:
    return [tensor.nbytes for tensor in call.inputs if not tensor.is_contiguous()]


def _cudnn_copies(call: Call, result: Any) -> list[int]:
    """cuDNN takes all images in one memory format: channels last, if any of them has it."""
    images = [tensor for tensor in call.inputs if tensor.dim() == call.inputs[0].dim()]
    last = any(map(is_channels_last, images))
    layout = torch.channels_last if last else torch.contiguous_format
    return [image.nbytes for image in images if not image.is_contiguous(memory_format=layout)]


def _converted_input(call: Call, result: Any) -> list[int]:
    """A reduction converts its input to the result's type first, unless from half to float."""
    source = call.args[0]
    from_half = source.dtype in HALVES and result.dtype == torch.float32
    same = source.dtype == result.dtype
    return [] if same or from_half else [source.numel() * result.element_size()]


def _flash_backward(call: Call, result: Any) -> list[int]:
    """Sums for each row, the query's gradient in float, and a gradient for each repeated head."""
    query, key = call.argument("query"), call.argument("key")
    batch, heads, length, width = query.shape
    rows = batch * heads * round_up(length, 128)
    repeats = heads // key.shape[1]
    repeated = [key.nbytes * repeats] * 2 if repeats > 1 else []
    return [rows * _FLOAT, rows * round_up(width, 32) * _FLOAT, *repeated]


def _efficient_backward(call: Call, result: Any) -> list[int]:
    """Sums for each row, and the query's gradient in float, in whole tiles."""
    *outer, length, width = call.argument("query").shape
    heads = math.prod(outer)
    return [heads * length * _FLOAT, heads * round_up(length, 64) * round_up(width, 64) * _FLOAT]


_TEMPORARIES: dict[str, Callable[[Call, Any], list[int]]] = {
    **dict.fromkeys(_MATRIX_PRODUCTS, _blas_copies),
    **dict.fromkeys(CONTIGUOUS_KERNELS, _contiguous_copies),
    **dict.fromkeys(("convolution", "convolution_backward"), _cudnn_copies),
    **dict.fromkeys(("sum", "mean", "prod", "cumsum", "cumprod"), _converted_input),
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
