"""How the figures of `Holdings` print."""

from jitalloc.answers.malloc.holdings import ArenaRow, Holdings
from jitalloc.support.text import Table
from jitalloc.units import format_size

_PARTS = {
    "live": "live data",
    "headers": "rounding and headers",
    "cached": "freed, but in a thread cache or a fast bin",
    "below": "free, but under a live or cached block",
    "tops": "free, in the tops of arenas",
}


def parts_table(holdings: Holdings, moment: str) -> Table:
    rows = [
        (_PARTS[name], format_size(size), f"{size / max(holdings.held, 1):.1%}")
        for name, size in holdings.parts.items()
    ]
    rows.append(("held by malloc", format_size(holdings.held), ""))
    if holdings.own_mappings:
        rows.append(("mapped by the program itself", format_size(holdings.own_mappings), ""))
    return Table(rows, (moment, "", ""), (1, 2))


def blockers_table(holdings: Holdings) -> Table:
    rows = [
        (format_size(row.free), f"{row.blocks:,}", format_size(row.size), row.source)
        for row in holdings.blockers
    ]
    return Table(rows, ("free just below", "blocks", "their size", "allocated at"), (0, 1, 2))


def arenas_table(holdings: Holdings) -> Table:
    rows = [
        (*map(format_size, (row.held, row.live, row.top)), f"{row.threads:,}", _name(row))
        for row in holdings.arenas
    ]
    return Table(rows if rows[1:] else [], ("held", "live", "top", "threads", ""), range(4))


def about_trim(holdings: Holdings) -> str:
    words = f"malloc_trim(0) here would give back {format_size(holdings.trim_returns)}."
    if holdings.trim_drops:
        words += (
            f" It would also drop {format_size(holdings.trim_drops)} of pages inside free chunks, "
            "which lowers resident memory by up to that much, but not the bytes held."
        )
    return words


def _name(row: ArenaRow) -> str:
    return f"arena {row.number}" if row.number else "main arena"
