"""Policies by name: the built-in ones and the user's own."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from numba.extending import is_jitted

from jitalloc.compiled.jit import recompiled
from jitalloc.engine.heap import Heap
from jitalloc.errors import ArgumentError, unknown_name
from jitalloc.policies import settings as kinds
from jitalloc.policies.bfc import Bfc
from jitalloc.policies.binary_buddy import BinaryBuddy
from jitalloc.policies.model import Model, Policy
from jitalloc.policies.paddle_auto_growth import PaddleAutoGrowth
from jitalloc.policies.paddle_buddy import PaddleBuddy
from jitalloc.policies.pairs import parse_pairs
from jitalloc.policies.tlsf import Tlsf
from jitalloc.policies.torch_caching import TorchCaching

DEFAULT = "paddle-buddy"

BUILT_IN = (PaddleBuddy, PaddleAutoGrowth, TorchCaching, Bfc, Tlsf, BinaryBuddy)
MODELS: dict[str, Model] = {model.name: model() for model in BUILT_IN}

PolicyLike = Policy | str


def policy(name: PolicyLike = DEFAULT, conf: str = "", /, **settings: Any) -> Policy:
    """The allocator of that name, with these settings under upstream's own names.

    `conf` gives settings as text, such as the value of `PYTORCH_CUDA_ALLOC_CONF`; they may also
    follow the name, as in a printed policy. Any policy takes `align=N`, which wraps it in Paddle's
    AlignedAllocator. Raises `ArgumentError` for an unknown name or a value out of range.
    """
    if not isinstance(name, PolicyLike):
        raise ArgumentError(f"a policy is a name or the result of jitalloc.policy, not {name!r}")
    conf = settings.pop("conf", conf) or ""
    if isinstance(name, str):
        if "_ALLOC_CONF" in name:
            name = f"{TorchCaching.name} {name.removeprefix(TorchCaching.name)}"
        name, _, text = name.strip().partition(" ")
        if name not in MODELS:
            raise unknown_name("policy", name, MODELS)
        model, given = MODELS[name], parse_pairs(text)
    else:
        model, given = name._model, name._given
    return Policy(model, given | parse_pairs(str(conf)) | settings)


class _UserModel(Model):
    def __init__(
        self, name: str, settings: Mapping[str, Any], state: Mapping[str, Any], layout: Any
    ) -> None:
        self.name = name
        self._defaults, self._state, self._layout = dict(settings), dict(state), layout

    @property
    def settings(self) -> Mapping[str, kinds.Setting]:  # type: ignore[override]
        return {name: kinds.like(name, default) for name, default in self._defaults.items()}

    def prepare(self, values: Mapping[str, Any], capacity: int | None) -> dict[str, Any]:
        return {**values, **self._state}

    def new_heap(self, values: Mapping[str, Any], capacity: int | None) -> Heap:
        pools, per_lane, header, own_ties = self._layout
        heap = Heap(capacity, pools * (not per_lane), pools * per_lane, own_ties, burst=2)
        heap.header = header
        return heap

    def candidates(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Both values of a flag; a quarter to four times a size."""
        return {
            name: [False, True]
            if isinstance(value, bool)
            else [max(value * scale // 4, 1) for scale in (1, 2, 4, 8, 16)]
            for name, value in values.items()
            if isinstance(value, int) and (value or isinstance(value, bool))
        }


def register_policy(
    name: str,
    allocate: Callable[..., int],
    free: Callable[..., None] | None = None,
    release: Callable[..., None] | None = None,
    *,
    start: Callable[..., None] | None = None,
    settings: Mapping[str, Any] | None = None,
    state: Mapping[str, Any] | None = None,
    pools: int = 1,
    per_lane: bool = False,
    header: int = 0,
    own_ties: bool = False,
) -> None:
    """Make `@njit` functions built from `jitalloc.kit` a policy, usable wherever a built-in is.

    `allocate(heap, settings, size, lane)` returns a block in use, or NONE. By default,
    `free(heap, settings, block)` merges with free neighbours, `release(heap, settings, lane)` gives
    back idle segments, and `start(heap, settings)` does nothing. `settings` and `state` give the
    first values of the fields of the kernels' `settings`; users can set only the former. The index
    has `pools` pools, or that many for each lane. Registering your own name again replaces it.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise ArgumentError(f"a policy's name is letters, digits, '-', '_' and '.', not {name!r}")
    if isinstance(MODELS.get(name), BUILT_IN):
        raise ArgumentError(f"{name} is a built-in policy: choose another name")
    if clashes := set(settings or ()) & {"align", "conf", *(state or ())}:
        raise ArgumentError(f"a setting cannot be called {min(clashes)!r}: the name is taken")
    layout = (
        kinds.whole(1, 1, 1024).parse("pools", pools),
        bool(per_lane),
        kinds.size(0).parse("header", header),
        bool(own_ties),
    )
    model = _UserModel(name, settings or {}, state or {}, layout)
    roles: dict[str, Any] = {"allocate": (allocate, 4), "free": (free, 3), "release": (release, 3)}
    roles["start"] = (start, 2)
    for role, (function, count) in roles.items():
        if function is None and role != "allocate":
            continue
        if not is_jitted(function) or len(inspect.signature(function).parameters) != count:
            raise ArgumentError(f"{role} must be an @njit function of {count} arguments")
        setattr(model, role, recompiled(function))
    Policy(model, {})  # checks the defaults
    MODELS[name] = model
