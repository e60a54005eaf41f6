"""The rule of Paddle's AlignedAllocator, for simulated and real memory alike."""

from jitalloc.compiled.jit import inlined


@inlined
def skip_to_aligned(address: int, alignment: int) -> int:
    """The distance up to the next multiple of a power of two; 0 if the address is one."""
    return -address & (alignment - 1)
