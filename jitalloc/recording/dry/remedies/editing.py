"""Runs a remedy's lines inside an unchanged script, and surveys the script's model."""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from types import FrameType, MethodType
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from jitalloc.recording.dry.calls import Call
from jitalloc.recording.dry.log import Log, callers
from jitalloc.recording.dry.patches import Patches
from jitalloc.recording.dry.remedies.edits import Edit, ScriptSurvey
from jitalloc.recording.dry.rules.blocks import Blocks
from jitalloc.recording.dry.storages import tensors_in

_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "lightning", "diffusers")
_MOST_BATCHES = 4
"""Further batches of one step repeat the last one."""
_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.", "torch._dynamo.")


class Editing:
    """`known` is the survey of an earlier run, which says what the lines call `model`."""

    def __init__(self, edits: Sequence[Edit], known: ScriptSurvey) -> None:
        self._edits, self._model = edits, (known.model_class, known.model)
        self._built, self._batches = Counter[str](), Counter[int]()
        self._accumulated = min(max((edit.accumulated for edit in edits), default=1), _MOST_BATCHES)
        self._is_accumulating = False
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._survey, self._weights, self._flops = ScriptSurvey(), 0, 0

    def install(self, patches: Patches, log: Log) -> None:
        def count(
            original: Any, blocks: Any, rule: Any, call: Call, result: Any, *rest: Any
        ) -> None:
            if log.step == 1 and (
                formula := flop_registry.get(call.operator.function.overloadpacket)
            ):
                self._flops += _flops(formula, call, result)
            original(blocks, rule, call, result, *rest)

        def call(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not log.modules.depth and module not in self._seen:
                self._seen.add(module)
                self._look_at(module, args, kwargs)
            return original(module, *args, **kwargs)

        patches.wrap(Blocks, "follow", count)
        patches.wrap(torch.nn.Module, "__init__", self._build)
        patches.wrap(torch.nn.Module, "__call__", call)
        patches.wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
        for owner in (torch.optim.Optimizer, torch.nn.Module):
            patches.wrap(owner, "zero_grad", self._clear)
        self._run("top")

    def survey(self) -> ScriptSurvey:
        libraries = [name for name in sys.modules if name.partition(".")[0] in _LIBRARIES]
        return self._survey._replace(
            flops=self._flops // self._accumulated, libraries=tuple(libraries)
        )

    def _run(self, place: str, **names: Any) -> None:
        for edit in self._edits:
            if edit.place == place:
                exec(compile(edit.lines, f"<{edit.name}>", "exec"), dict(names))

    def _build(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if any(map(_imports_library, callers())):
            return  # which happens only in the first run
        self._built[name := type(module).__name__] += 1
        self._numbers[module] = self._built[name]
        if (name, self._built[name]) == self._model:
            builders = [
                frame
                for frame in callers()
                if frame.f_code.co_name == "from_pretrained"
                or (frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is module)
            ]
            _on_return(builders[-1], lambda: self._run("model", model=module))

    def _step(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Only every so many act. One that is given a closure, as in Lightning, still calls it."""
        self._batches[id(optimizer)] += 1
        closure = next(iter((*args, *kwargs.values())), None)
        is_due = self._batches[id(optimizer)] % self._accumulated == 0
        loss = original(optimizer, *args, **kwargs) if is_due else closure and closure()
        self._is_accumulating = not is_due
        return loss

    def _clear(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        if not self._is_accumulating:
            original(*args, **kwargs)

    def _make_optimizer(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if self._accumulated > 1:
            optimizer.step = MethodType(
                functools.partial(self._step, type(optimizer).step), optimizer
            )
        if getattr(torch.optim, name := type(optimizer).__name__, None) is type(optimizer):
            self._survey = self._survey._replace(optimizer=name)

    def _look_at(self, called: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """The model is the largest module that is called, or one of transformers inside it."""
        inner = [module for module in called.modules() if not _is_wrapper(module)]
        pretrained = [
            each for each in inner if hasattr(type(each), "gradient_checkpointing_enable")
        ]
        weights = [each for each in called.parameters() if each.is_floating_point()]
        trained = sum(each.numel() * (1 + each.requires_grad) for each in weights)
        if trained <= self._weights:
            return
        model, self._weights = (pretrained or inner)[0], trained
        blocks = dict(_repeated_blocks(model, ""))
        classes = sorted({_class_of(each) for each in blocks.values()})
        alike = [each for each in model.modules() if _class_of(each) in classes]
        self._survey = self._survey._replace(
            model=self._numbers.get(model),
            model_class=_class_of(model),
            model_type=model.config.model_type if pretrained else "",
            blocks=tuple(blocks),
            block_classes=tuple(classes) if len(alike) == len(blocks) else (),
            is_float32=max(weights, key=torch.numel).dtype == torch.float32,
            takes_floats=any(x.is_floating_point() for x in tensors_in(*args, *kwargs.values())),
            takes_labels=kwargs.get("labels") is not None,
            has_batch_norm=any("BatchNorm" in _class_of(each) for each in inner),
            has_autocast=torch.is_autocast_enabled("cuda"),
        )


def _imports_library(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return frame.f_code.co_name == "<module>" and package in _LIBRARIES


def _flops(formula: Any, call: Call, result: Any) -> int:
    try:
        return formula(*call.args, **call.kwargs, out_val=result)
    except AssertionError:  # some formulas for attention do not expect every grouping of heads
        return 0


def _on_return(frame: FrameType, action: Any) -> None:
    """Python calls a running frame's own trace function only while some global one is set."""

    def trace(frame: FrameType, event: str, value: Any) -> Any:
        if event == "return":
            sys.settrace(None)
            action()
        return trace

    frame.f_trace, frame.f_trace_lines = trace, False
    sys.settrace(lambda *_: None)


def _own_class(module: Any) -> type:
    """FSDP2 gives a module a subclass of its own class."""
    is_sharded = type(module).__name__.startswith("FSDP") and len(type(module).__bases__) == 2
    return type(module).__bases__[1] if is_sharded else type(module)


def _class_of(module: Any) -> str:
    return _own_class(module).__name__


def _is_wrapper(module: Any) -> bool:
    return _own_class(module).__module__.startswith(_WRAPPERS)


def _repeated_blocks(module: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The outermost siblings of one class that have submodules and parameters, by their paths."""
    children = {
        f"{path}{name}": next(each for each in child.modules() if not _is_wrapper(each))
        for name, child in module.named_children()
    }
    kinds = Counter(map(_class_of, children.values()))
    for name, child in children.items():
        is_list = isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)
        has_parts = any(True for _ in child.children()) and any(True for _ in child.parameters())
        if has_parts and kinds[_class_of(child)] > 1 and not is_list:
            yield name, child
        else:
            yield from _repeated_blocks(child, f"{name}.")
