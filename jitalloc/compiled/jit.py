"""Compile options, entries and machine instructions. No other file repeats them."""

import contextlib
import ctypes
import inspect
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import numba
import numpy as np
import numpy.ma  # Numba imports it in a first call, where a fork would not wait for it
from llvmlite import ir
from numba import types
from numba.core import cgutils, event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError
from numba.core.registry import cpu_target
from numba.extending import intrinsic, is_jitted, register_jitable

from jitalloc.compiled import plain
from jitalloc.compiled.cache import VerifiedCache
from jitalloc.compiled.fingerprint import Fingerprint, fingerprint
from jitalloc.compiled.plain import plainly
from jitalloc.errors import ArgumentError
from jitalloc.support.forks import wait_before_fork
from jitalloc.support.garbage import no_collections

Function = TypeVar("Function", bound=Callable[..., Any])

# Without Numba's runtime a call counts no references, which makes small functions free.
OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

TESTED_NUMBA = ("0.61", "0.62", "0.63", "0.64", "0.65", "0.66", "0.67", "0.68")
"""Any other gets its kernels by Numba's public route, which runs as fast and compiles slower."""

wait_before_fork(global_compiler_lock)

# Numba makes this on first use, under a lock of its own and then the compiler's. A thread that
# compiles takes those locks in the other order, so it is made before any thread can do that.
_ = cpu_target.target_context


def _register(function: Function, forceinline: bool) -> Function:
    options = OPTIONS | {"forceinline": forceinline}
    if ".".join(numba.__version__.split(".")[:2]) not in TESTED_NUMBA:
        return register_jitable(**options)(function)
    from jitalloc.compiled import kernels

    kernels.register(function, options)
    return function


def kernel(function: Function) -> Function:
    """Make a function callable from compiled code. It cannot create arrays."""
    return _register(function, forceinline=False)


def inlined(function: Function) -> Function:
    """A kernel on the hot path, which is always compiled into its caller."""
    return _register(function, forceinline=True)


def njit_arguments(function: Any) -> int | None:
    """How many arguments a user's `@njit` function takes; None for anything else."""
    known = inspect.isfunction(function) if plain.DISABLED else is_jitted(function)
    return len(inspect.signature(function).parameters) if known else None


def recompiled(dispatcher: Any, **changes: Any) -> Any:
    """A user's `@njit` function afresh, so that it brings no code compiled or cached earlier.

    Any other function is returned as it is.
    """
    if not is_jitted(dispatcher):
        return dispatcher
    options = {**dispatcher.targetoptions, "forceinline": True, "no_cfunc_wrapper": True, **changes}
    return numba.jit(locals=dispatcher.locals, **options)(dispatcher.py_func)


class Entry:
    """A compiled function that Python calls. It is compiled on first use and cached on disk."""

    def __init__(self, function: Any, options: dict[str, Any], **names: Any):
        """`names` replace the function's globals, which specialises one loop for many policies."""
        self._function = FunctionType(
            function.__code__,
            function.__globals__ | names if names else function.__globals__,
            argdefs=function.__defaults__,
        )
        self._options = options
        self._dispatcher: Any = None
        self._known: Fingerprint | None = None
        self.__doc__ = function.__doc__

    def __call__(self, *arguments: Any) -> Any:
        return self.dispatcher(*arguments)

    def specialised(self, **names: Any) -> "Entry":
        """The same function with some of its globals replaced, under a cache entry of its own."""
        return Entry(self._function, self._options, **names)

    @property
    def _fingerprint(self) -> Fingerprint:
        # Before Python 3.12 `cached_property` has a lock, which a forked child could inherit.
        self._known = self._known or fingerprint(self._function)
        return self._known

    @property
    def digest(self) -> str:
        """Changes with any of the code that it compiles."""
        return self._fingerprint.digest

    @property
    def names(self) -> frozenset[str]:
        """The names in all the code that it compiles, which show the fields that it may use."""
        return self._fingerprint.names

    @property
    def dispatcher(self) -> Any:
        """Numba's dispatcher, shared by all entries that compile the same code."""
        if self._dispatcher is None:
            with global_compiler_lock:
                key = (self._function.__code__, self.digest)
                if key not in _DISPATCHERS:
                    _DISPATCHERS[key] = self._new_dispatcher()
                self._dispatcher = _DISPATCHERS[key]
        return self._dispatcher

    def _new_dispatcher(self) -> Any:
        if plain.DISABLED:
            return plain.wrapping(self._function)
        self._function.__qualname__ = f"{self._function.__name__}_{self.digest}"
        made = numba.njit(**self._options)(self._function)
        if self._fingerprint.on_disk:
            with contextlib.suppress(RuntimeError):  # no folder for the cache is writable
                made._cache = VerifiedCache(self._function)
        return made

    def _compiled(self, integers: int) -> Any:
        signature = (types.int64,) * integers
        if signature not in self.dispatcher.overloads:
            with global_compiler_lock, no_collections():
                self.dispatcher.compile(signature)
        return self.dispatcher.overloads[signature]

    def awaits_cache(self, integers: int) -> bool:
        """Whether it has yet to be compiled, and could be loaded if another process did that."""
        cache, signature = getattr(self.dispatcher, "_cache", None), (types.int64,) * integers
        if not isinstance(cache, VerifiedCache) or signature in self.dispatcher.overloads:
            return False
        return not cache.path(signature, self.dispatcher.targetctx.codegen()).exists()

    def direct(self, integers: int) -> Callable[..., int]:
        """The function of that many integers, minus the cost of working out argument types."""
        return self.dispatcher if plain.DISABLED else self._compiled(integers).entry_point

    def address(self) -> int:
        """Where the function of one integer lies, for `call_entry`."""
        if plain.DISABLED:
            plain.OWNERS[id(self.dispatcher)] = self.dispatcher
            return id(self.dispatcher)
        compiled = self._compiled(1)
        return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def entry(function: Callable[..., Any]) -> Entry:
    """A function that Python calls. It runs without the GIL, and cannot create arrays."""
    return Entry(function, OPTIONS | {"nogil": True})


def brief_entry(function: Callable[..., Any]) -> Entry:
    """An entry that keeps the GIL, since letting go of it would cost more than the call."""
    return Entry(function, OPTIONS)


def compile_for_user(function: Entry, name: str, record: str) -> Callable[[int], int]:
    """`function.direct(1)`. If a user's code in it does not compile, `ArgumentError` says why."""
    try:
        return function.direct(1)
    except KeyError as error:  # Numba's answer to a field that a record lacks
        raise ArgumentError(f"{name} does not compile: {record} has no {error}") from error
    except NumbaError as error:
        lines = re.sub(r"\x1b\[\d+m", "", str(error)).splitlines()
        cause = " ".join([line for line in lines if line.strip()][:8])
        raise ArgumentError(f"{name} does not compile: {cause}") from error


class _CompileNotice(event.Listener):
    """Explains the first wait of a process whose code is not in the cache."""

    given = False

    def on_start(self, compilation: Any) -> None:
        ours = compilation.data["dispatcher"] in list(_DISPATCHERS.values())
        if ours and not self.given and sys.stderr:
            self.given = True
            print("jitalloc: compiling for this machine, on first use only", file=sys.stderr)

    def on_end(self, compilation: Any) -> None:
        pass


_DISPATCHERS: dict[object, Any] = {}
_NOTICE = _CompileNotice()
event.register("numba:compile", _NOTICE)

_I64 = ir.IntType(64)
C_FUNCTION = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
"""The type of function that `call_c` calls."""


def _instruction(*arguments: Any, returns: Any = types.int64) -> Callable[[Any], Any]:
    """Turn `emit(context, builder, *values)` into a function that kernels can call."""

    def wrap(emit: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = emit(context, builder, *values)
            return context.get_dummy_value() if result is None else result

        typed = returns(*arguments), generate
        typers = (
            lambda context: typed,
            lambda context, a: typed,
            lambda context, a, b: typed,
            lambda context, a, b, c: typed,
            lambda context, a, b, c, d: typed,
        )
        return intrinsic(typers[len(arguments)])

    return wrap


@plainly(lambda word: np.int64((int(word) % 2**64).bit_length() - 1))
@_instruction(types.int64)
def highest_bit(context: Any, builder: Any, word: Any) -> Any:
    """The position of the highest set bit of a word that is not 0."""
    return builder.xor(builder.ctlz(word, ir.Constant(ir.IntType(1), 1)), _I64(63))


@plainly(lambda word: highest_bit(word & -word))
@_instruction(types.int64)
def lowest_bit(context: Any, builder: Any, word: Any) -> Any:
    """The position of the lowest set bit of a word that is not 0."""
    return builder.cttz(word, ir.Constant(ir.IntType(1), 1))


@plainly(bool)
@_instruction(types.boolean, returns=types.boolean)
def rarely(context: Any, builder: Any, condition: Any) -> Any:
    """The condition, with a hint to lay the code out for its being false."""
    bit = ir.IntType(1)
    expect = builder.module.declare_intrinsic(
        "llvm.expect", [bit], ir.FunctionType(bit, [bit, bit])
    )
    return builder.call(expect, [condition, bit(0)])


@plainly(lambda: None)
@_instruction(returns=types.none)
def out_of_line(context: Any, builder: Any) -> None:
    """Keep the calling kernel out of its callers, so that their hot paths stay small."""
    builder.function.attributes.add("noinline")


@plainly(lambda address: np.int64(ctypes.c_int64.from_address(int(address)).value))
@_instruction(types.int64)
def word_at(context: Any, builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _I64.as_pointer()))


@plainly(lambda *arguments: ctypes.memmove(*map(int, arguments)))
@_instruction(types.int64, types.int64, types.int64, returns=types.none)
def copy_bytes(context: Any, builder: Any, to: Any, source: Any, size: Any) -> None:
    pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in (to, source))
    cgutils.raw_memcpy(builder, *pointers, size, 1)


@plainly(lambda address, size: ctypes.memset(int(address), 0, int(size)))
@_instruction(types.int64, types.int64, returns=types.none)
def clear_bytes(context: Any, builder: Any, address: Any, size: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(address, cgutils.voidptr_t), size, 0)


@plainly(lambda address, *values: C_FUNCTION(int(address))(*values))
@_instruction(types.int64, types.int64, types.int64, types.int64, returns=types.none)
def call_c(context: Any, builder: Any, address: Any, *values: Any) -> None:
    """Call the C function of three integers at an address."""
    function = ir.FunctionType(ir.VoidType(), [_I64] * 3)
    builder.call(builder.inttoptr(address, function.as_pointer()), values)


@plainly(lambda address, value: plain.OWNERS[address](value))
@_instruction(types.int64, types.int64)
def call_entry(context: Any, builder: Any, address: Any, value: Any) -> Any:
    """Call the entry at `Entry.address()`, and pass on what it raises."""
    convention, arguments = context.call_conv, (types.int64,)
    function = convention.get_function_type(types.int64, arguments)
    callee = builder.inttoptr(address, function.as_pointer())
    status, result = convention.call_function(builder, callee, types.int64, arguments, [value])
    with builder.if_then(status.is_error, likely=False):
        convention.return_status_propagate(builder, status)
    return result
