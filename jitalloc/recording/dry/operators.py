"""Sees every operator below autograd, and logs the GPU memory that it makes and uses."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from jitalloc.recording.dry import hooks
from jitalloc.recording.dry.calls import Call, MetaRunner, describe, dynamic_shape
from jitalloc.recording.dry.host import is_hollow, run_on_host
from jitalloc.recording.dry.log import Log, callers, refusal
from jitalloc.recording.dry.ranks import collectives
from jitalloc.recording.dry.rules.blocks import Blocks
from jitalloc.recording.dry.rules.table import Rule, rules_for
from jitalloc.recording.dry.storages import META, GpuBlock, block_of, on_gpu, place_new, tensors_in
from jitalloc.recording.dry.values import ALL_SELECTED, PREDICATES, SELECTIONS, Values
from jitalloc.support.cards import Card

_READS = {"_local_scalar_dense", *PREDICATES}
_COLLECTIVES = ("c10d::", "_c10d_functional::")
_NO_RULE = Rule()
_UNSEEN_NOTE = (
    "The GPU used tensors that were made on another thread or on the meta device. "
    "Each is counted only from its first use."
)


class Operators(hooks.DispatchMode):
    supports_higher_order_operators = True  # so that they arrive here, to be refused by name

    def __init__(self, log: Log, card: Card, before_call: Callable[[Call], None]) -> None:
        super().__init__()
        self._before_call = before_call
        self.backward_depth = 0
        """How many backward passes are running. Reentrant checkpointing nests them."""
        self.destination = ""
        """`"cuda"` or `"meta"`, while a function runs that the program gave that device."""
        self.sizing = ""
        """The name of the running function, if any integer that it reads becomes a size."""
        self._is_functional = False
        self._log, self._runner = log, MetaRunner()
        self.values = Values(log, self._runner)
        self._rules, self._blocks = rules_for(card), Blocks(log, card)
        self._operand: weakref.ref[GpuBlock] | None = None
        """The block that the last operator's result takes over, if it dies before the next."""

    def __torch_dispatch__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass first turns this into calls on plain tensors
        if isinstance(function, hooks.HigherOrderOperator):
            raise refusal(f"the operator {function.name()} cannot run in a dry run")
        with hooks.without_function_modes():
            call = Call(describe(function), args, kwargs or {})
            self.keep_operand()
            self._before_call(call)
            if call.operator.name.startswith(_COLLECTIVES):
                return self._communicate(call)
            kernel = self._rules.get(call.operator.name, _NO_RULE).kernel
            if kernel and call.inputs[0].is_meta:
                with self:
                    return kernel(*call.args, **call.kwargs)
            if call.operator.is_composite and call.operator.family not in PREDICATES:
                with self:  # in inference mode it arrives whole, and its parts must be seen
                    return hooks.run_composite(function, *call.args, **call.kwargs)
            if call.kwargs.get("device") == META or any(each.is_meta for each in call.inputs):
                return self._run_on_meta(call)
            if call.operator.family in _READS and any(map(is_hollow, call.inputs)):
                return self.values.to_host(call)
            return run_on_host(call, self._runner)

    def _communicate(self, call: Call) -> Any:
        """A functional collective makes its result, and then calls an operator of `c10d`."""
        with self:
            if call.operator.name.startswith("c10d::"):
                return collectives.run(call, self._log, self._is_functional)
            outer, self._is_functional = self._is_functional, True
            try:
                return hooks.run_shared_kernel(call.operator.function, *call.args, **call.kwargs)
            finally:
                self._is_functional = outer

    def keep_operand(self) -> None:
        """If the last operator's operand is still alive, its result keeps a block of its own."""
        if self._operand is not None and (operand := self._operand()):
            operand.successor = None
        self._operand = None

    def _run_on_meta(self, call: Call) -> Any:
        operator, log = call.operator, self._log
        log.count_operator()
        if "sparse" in operator.family or any(x.layout != torch.strided for x in call.inputs):
            raise refusal("sparse tensors on the GPU cannot run in a dry run")
        blocks = [block_of(tensor, log) for tensor in call.inputs]
        for tensor, block in zip(call.inputs, blocks, strict=True):
            if block and type(tensor) is torch.nn.Parameter:
                log.label(block.id, "parameter")
        if operator.name == "lift_fresh":  # a tensor that PyTorch has made from a list
            place_new(call.inputs, log)
        if operator.is_view or not self._is_for_gpu(call, blocks):
            return call.run()
        if operator.reads_inputs and not all(blocks) and place_new(call.inputs, log):
            log.note(_UNSEEN_NOTE)
        return self._run_on_gpu(call)

    def _run_on_gpu(self, call: Call) -> Any:
        rule, leaves_gpu = self._rules.get(call.operator.family, _NO_RULE), _leaves_gpu(call)
        if leaves_gpu:
            result = self._read(call)
        else:
            result = rule.layout(call, self._shape) if rule.layout else self._shape(call)
        made = [each for each in tensors_in(result) if each.is_meta and not on_gpu(each)]
        self._blocks.follow(rule.blocks, call, result, self.backward_depth > 0)
        self._log_uses(call, made)
        if not leaves_gpu:
            self.values.update(call, made)
        if rule.in_place and self._log.phase == "backward" and made:
            self._offer_operand(call, made[0])
        return result

    def _is_for_gpu(self, call: Call, blocks: list[GpuBlock | None]) -> bool:
        """False for an operator on tensors that the program itself has put on the meta device."""
        if self.destination:
            return self.destination == "cuda"
        return any(blocks) or not any(tensor.is_meta for tensor in call.inputs)

    def _read(self, call: Call) -> Any:
        source, queues = call.inputs[0], self._log.queues
        if not (call.kwargs.get("non_blocking") or call.args[2:] == (True,)):
            queues.synchronize(queues.current)
        is_count = not source.is_floating_point() and source.dtype != torch.bool
        if self.sizing and is_count and not self.values.are_known(source):
            raise dynamic_shape(self.sizing)
        return self.values.to_host(call)

    def _shape(self, call: Call) -> Any:
        """The call's results as meta tensors."""
        if call.operator.name == "index.Tensor":
            return self._runner.run(self.values.without_masks(call))
        if call.operator.has_dynamic_shape and self.values.are_known(*call.inputs):
            return self.values.shaped_by_data(call)
        if call.operator.name in SELECTIONS:
            self._log.assume(ALL_SELECTED)
            return SELECTIONS[call.operator.name](*call.args, **call.kwargs)
        return self._runner.run(call)

    def _log_uses(self, call: Call, made: list[Any]) -> None:
        written = {block_of(tensor, self._log) for tensor in made + call.written}
        read = call.inputs if call.operator.reads_inputs else []
        if "empty" not in call.operator.family:
            for block in dict.fromkeys(block_of(tensor, self._log) for tensor in read + made):
                if block:
                    self._log.use(block.id, block in written)

    def _offer_operand(self, call: Call, result: Any) -> None:
        """Let the result take over the first operand's block, if CUDA would work in place."""
        source = call.args[0]
        operand, successor = block_of(source, self._log), block_of(result, self._log)
        if (
            not (operand and successor and operand.size == successor.size > 0)
            or torch.is_grad_enabled()
        ):
            return
        if (source.shape, source.dtype) != (result.shape, result.dtype):
            return
        if next(callers()).f_code.co_name != hooks.RUN_BACKWARD[1]:
            return  # Python code called it, and meant it to be out of place
        if call.operator.family == "add" and (hooks.is_view(source) or len(call.inputs) != 2):
            return
        operand.successor, self._operand = successor, weakref.ref(operand)


def _leaves_gpu(call: Call) -> bool:
    family = call.operator.family
    if family == "_to_copy":
        return call.kwargs.get("device", META) != META
    return family in _READS or (family == "copy_" and not call.args[0].is_meta)
