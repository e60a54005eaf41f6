"""The GPUs that are known by name."""

import numbers
import re
from typing import NamedTuple

from jitalloc.errors import ArgumentError, unknown_name
from jitalloc.units import KiB, MiB, format_size, parse_size

CONTEXT = 768 * MiB
"""The allowance for the CUDA context and its kernels, which lie outside any allocator.

On an H200 they took 630 to 830 MiB. A dry run's margin is larger than the excess on every card.
"""

WORKSPACES = _USUAL_WORKSPACE, _LARGE_WORKSPACE = 8_519_680, 32 * MiB
"""What cuBLAS takes for each thread and never frees, on most cards and on some."""
_MULTIPROCESSORS = {
    (7, 0): (2048, 96 * KiB),
    (7, 5): (1024, 64 * KiB),
    (8, 0): (2048, 164 * KiB),
    **dict.fromkeys([(8, 6), (8, 9), (12, 0)], (1536, 100 * KiB)),
    **dict.fromkeys([(9, 0), (10, 0)], (2048, 228 * KiB)),
}
"""For each compute capability: the threads and the shared memory of one multiprocessor."""


class Card(NamedTuple):
    """What a dry run needs to know of a GPU."""

    name: str
    memory: int
    """The total that CUDA reports. It varies with the driver, so it is the least that was found
    for the kind of card in published profiles, device properties and out-of-memory messages."""
    product: str = ""
    """The name that CUDA reports. A card that does not run CUDA has only a name and a memory."""
    capability: tuple[int, int] = (0, 0)
    multiprocessors: int = 0
    megahertz: int = 0
    memory_megahertz: int = 0
    bus_bits: int = 0
    cache: int = 0
    """The bytes of its level 2 cache."""
    workspace: int = _USUAL_WORKSPACE
    """What PyTorch gives cuBLAS, for each thread and stream."""

    @property
    def resident_threads(self) -> int:
        return _MULTIPROCESSORS[self.capability][0]

    @property
    def shared_memory(self) -> int:
        return _MULTIPROCESSORS[self.capability][1]

    @property
    def has_bfloat16(self) -> bool:
        """Whether its hardware computes in bfloat16 and TF32. Older cards emulate bfloat16."""
        return self.capability >= (8, 0)


_CUDA_CARDS = (  # the fields of `Card`, with memory and cache in MiB
    ("A10", 22_516, "NVIDIA A10", (8, 6), 72, 1695, 6251, 384, 6),
    ("A10G", 22_587, "NVIDIA A10G", (8, 6), 80, 1710, 6251, 384, 6),
    ("A100-40GB", 40_326, "NVIDIA A100-SXM4-40GB", (8, 0), 108, 1410, 1215, 5120, 40),
    ("A100-80GB", 81_038, "NVIDIA A100-SXM4-80GB", (8, 0), 108, 1410, 1593, 5120, 40),
    ("B200", 182_631, "NVIDIA B200", (10, 0), 148, 1965, 3996, 7680, 126),
    ("H100-80GB", 81_079, "NVIDIA H100 80GB HBM3", (9, 0), 132, 1980, 2619, 5120, 50),
    ("H200", 143_073, "NVIDIA H200", (9, 0), 132, 1980, 3201, 6016, 60),
    ("L4", 22_478, "NVIDIA L4", (8, 9), 58, 2040, 6251, 192, 48),
    ("L40S", 45_589, "NVIDIA L40S", (8, 9), 142, 2520, 9001, 384, 96),
    ("RTX-3090", 24_084, "NVIDIA GeForce RTX 3090", (8, 6), 82, 1695, 9751, 384, 6),
    ("RTX-4080", 16_049, "NVIDIA GeForce RTX 4080", (8, 9), 76, 2505, 11201, 256, 64),
    ("RTX-4090", 24_084, "NVIDIA GeForce RTX 4090", (8, 9), 128, 2520, 10501, 384, 72),
    ("RTX-5090", 32_094, "NVIDIA GeForce RTX 5090", (12, 0), 170, 2407, 14001, 512, 96),
    ("RTX-A6000", 48_676, "NVIDIA RTX A6000", (8, 6), 84, 1800, 8001, 384, 6),
    ("T4", 14_930, "Tesla T4", (7, 5), 40, 1590, 5001, 256, 4),
    ("V100-16GB", 16_130, "Tesla V100-SXM2-16GB", (7, 0), 80, 1530, 877, 4096, 6),
    ("V100-32GB", 32_505, "Tesla V100-SXM2-32GB", (7, 0), 80, 1530, 877, 4096, 6),
)


def _in_bytes(card: Card) -> Card:
    workspace = _LARGE_WORKSPACE if card.capability >= (9, 0) else _USUAL_WORKSPACE
    return card._replace(memory=card.memory * MiB, cache=card.cache * MiB, workspace=workspace)


CARDS = {row[0]: _in_bytes(Card(*row)) for row in _CUDA_CARDS}
CARDS["MI300X"] = Card("MI300X", 196_592 * MiB)
DEFAULT_CARD = CARDS["A100-80GB"]
"""The card of a dry run that names none."""


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).upper()


_BY_KEY = {_key(name): card for name, card in CARDS.items()}


def card_named(name: object) -> Card:
    """A card that a dry run can imitate. Raises `ArgumentError` for any other name."""
    if _key(str(name)) not in _BY_KEY:
        raise ArgumentError(str(unknown_name("card", str(name), CARDS)))
    card = _BY_KEY[_key(str(name))]
    if not card.product:
        raise ArgumentError(f"a dry run imitates CUDA, so {card.name} can only be the capacity")
    return card


def card_of(value: object) -> Card | None:
    """The card that text starting with a letter names; None for what can only be a size."""
    if not isinstance(value, str) or not value.strip()[:1].isalpha():
        return None
    if _key(value) not in _BY_KEY:
        problem = unknown_name("card", value, CARDS)
        raise ArgumentError(f"capacity must be a size such as '24GiB', or a card's name; {problem}")
    return _BY_KEY[_key(value)]


def card_to_imitate(name: str | None, capacity: object) -> Card:
    """The named card; or else the one that the capacity names, if it runs CUDA."""
    if name:
        return card_named(name)
    card = card_of(capacity)
    return card if card and card.product else DEFAULT_CARD


def parse_capacity(value: object) -> int:
    """Bytes from a size, or from a card's name, which stands for its memory less `CONTEXT`."""
    is_float = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
    if is_float or (isinstance(value, str) and re.fullmatch(r"\d*\.\d*", value.strip())):
        raise ArgumentError(
            "capacity must be an int of bytes, text such as '2GiB', or in a sweep a share of the "
            f"peak such as '200%'; {value} has no unit"
        )
    card = card_of(value)
    return card.memory - CONTEXT if card else parse_size(value, "capacity")


def capacity_note(value: object) -> str:
    """A sentence that says what a card's name stands for; empty for a size."""
    card = card_of(value)
    if card is None:
        return ""
    runtime = "CUDA" if card.product else "ROCm"
    return (
        f"{card.name} stands for {format_size(card.memory - CONTEXT)}: "
        f"the {format_size(card.memory)} that {runtime} reports, "
        f"less {format_size(CONTEXT)} for the {runtime} context."
    )
