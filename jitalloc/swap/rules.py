"""The compiled rules of a pool's schedule, for real runs and simulations alike.

What is needed furthest in the future is evicted first, and the steps are taken to repeat in a
cycle. Decisions depend on the calls alone, never on data or timing. Callers check that what must
stay in memory fits the budget.
"""

from typing import Any

from jitalloc.compiled.jit import entry, inlined, kernel
from jitalloc.compiled.struct import pointer_as
from jitalloc.swap import cache as core
from jitalloc.swap.cache import CACHE, NO_BUDGET, Cache, is_resident, room
from jitalloc.swap.timetable import ENDED, ENDING, LISTED, TIMETABLE, UNLISTED, Timetable

(
    ENTER, LEAVE, LOAD, LOOK_AHEAD, CAN_LOOK_AHEAD, FLUSH_EXCEPT,
    VALIDATE, INVALIDATE, DISCARD, RESTORE, CYCLE,
) = range(11)  # fmt: skip

_NEVER = _EVERYTHING = NO_BUDGET
_ANY_POOL = -1


@inlined
def _cache(table: Timetable) -> Cache:
    return pointer_as(table.cache, CACHE)


@inlined
def _users(table: Timetable, row: int) -> range:
    """Where a row's elements are in `table.users`."""
    return range(table.users_start[row], table.users_start[row + 1])


@kernel
def _after(column: Any, start: int, stop: int, value: int) -> int:
    """The first place in an ascending range of a column that holds more than `value`."""
    while start < stop:
        middle = (start + stop) >> 1
        if column[middle] > value:
            stop = middle
        else:
            start = middle + 1
    return start


@kernel
def _row_of(table: Timetable, step: int) -> int:
    row = _after(table.step, 0, table.rows, step) - 1
    return row if row >= 0 and table.step[row] == step else table.rows


@kernel
def _last_step(table: Timetable, element: int) -> int:
    return table.step[table.uses[table.uses_start[element + 1] - 1]]


@kernel
def _spans(table: Timetable, element: int, step: int) -> bool:
    """Whether a short-lived element's data matters during that step."""
    return table.step[table.uses[table.uses_start[element]]] <= step <= _last_step(table, element)


@kernel
def _requeue(table: Timetable, element: int) -> None:
    """Give an element the time of its next use, counted in rows since the first lap began."""
    start, stop = table.uses_start[element], table.uses_start[element + 1]
    use = _after(table.uses, start, stop, table.passed - 1)
    if start == stop:
        time = _NEVER
    elif use < stop:
        time = table.lap * table.rows + table.uses[use]
    else:
        time = (table.lap + 1) * table.rows + table.uses[start]
    core.reprioritise(_cache(table), element, time)


@kernel
def _requeue_rows(table: Timetable, start: int, stop: int) -> None:
    for use in range(table.users_start[start], table.users_start[stop]):
        if is_resident(_cache(table), table.users[use]):
            _requeue(table, table.users[use])


@kernel
def _move_to(table: Timetable, step: int) -> None:
    """Set the present step, and requeue the elements whose next use it reaches or passes."""
    start, wraps = table.passed, step < table.now
    table.now, table.passed = step, _after(table.step, 0, table.rows, step)
    if wraps:
        table.lap += 1
        _requeue_rows(table, start, table.rows)
        start = 0
    _requeue_rows(table, start, table.passed)


@kernel
def _stored_below(table: Timetable, place: int) -> int:
    """How many of the elements in `in_file` end before that place."""
    start, stop = 0, table.in_file_count
    while start < stop:
        middle = (start + stop) >> 1
        if table.end[table.in_file[middle]] < place:
            start = middle + 1
        else:
            stop = middle
    return start


@kernel
def _list_in_file(table: Timetable, element: int) -> None:
    if not table.long_lived[element]:
        at = _stored_below(table, table.place[element])
        for later in range(table.in_file_count, at, -1):
            table.in_file[later] = table.in_file[later - 1]
        table.in_file[at] = element
        table.in_file_count += 1


@kernel
def _unlist_in_file(table: Timetable, element: int) -> None:
    if not table.long_lived[element]:
        at = _stored_below(table, table.place[element])
        table.in_file_count -= 1
        for later in range(at, table.in_file_count):
            table.in_file[later] = table.in_file[later + 1]


@kernel
def _discard(table: Timetable, element: int) -> None:
    stored = _cache(table).stored[element]
    core.discard(_cache(table), element)
    if stored:
        _unlist_in_file(table, element)
    table.phase[element] = min(table.phase[element], LISTED)


@kernel
def _claim_place(table: Timetable, element: int) -> bool:
    """Clear the element's place in the file, and return whether that was possible.

    After steps that ran out of order, another element may still be stored there. At most one of
    two overlapping elements spans the present step, and that one keeps the place.
    """
    start = stop = _stored_below(table, table.place[element])
    while stop < table.in_file_count and table.place[table.in_file[stop]] <= table.end[element]:
        other = table.in_file[stop]
        if _spans(table, other, table.now) and table.phase[other] != ENDED:
            return False
        stop += 1
    for _ in range(start, stop):
        other = table.in_file[start]
        if is_resident(_cache(table), other):
            _unlist_in_file(table, other)
            _cache(table).stored[other] = False
        else:
            _discard(table, other)
    return True


@kernel
def _invalidate(table: Timetable, element: int) -> None:
    cache = _cache(table)
    if not is_resident(cache, element):
        return
    stored = cache.stored[element] != 0
    if table.phase[element] == ENDED or not (stored or _claim_place(table, element)):
        _discard(table, element)
        return
    core.swap_out(cache, element)
    if not stored:
        _list_in_file(table, element)


@kernel
def _keep(table: Timetable, row: int, kept: int) -> None:
    for use in _users(table, row):
        table.kept[table.users[use]] = kept


@kernel
def _evict(table: Timetable, lacking: int, row: int, pool: int) -> None:
    """Evict `lacking` bytes of a pool, or all it has, sparing `row` and `table.pinned`."""
    cache, taken, freed = _cache(table), 0, 0
    _keep(table, row, 1)
    _keep(table, table.pinned, 1)
    while freed < lacking and cache.residents:
        element = table.taken[taken] = core.first(cache)
        core.dequeue(cache, element)
        taken += 1
        if not table.kept[element] and table.phase[element] != ENDED:
            freed += cache.length[element]
    candidates = 0
    for at in range(taken):
        element = table.taken[at]
        core.enqueue(cache, element)
        if not table.kept[element] and (pool == _ANY_POOL or pool == table.pool[element]):
            table.taken[candidates] = element
            candidates += 1
    _keep(table, row, 0)
    _keep(table, table.pinned, 0)
    # Ended elements go last: until the next step begins, the user may still want its results.
    for ended in range(2):
        for at in range(candidates):
            element = table.taken[at]
            is_due = ended == 1 or table.phase[element] != ENDED
            if lacking > 0 and is_due and is_resident(cache, element):
                lacking -= cache.length[element]
                _invalidate(table, element)


@kernel
def _swap_in(table: Timetable, element: int) -> None:
    _requeue(table, element)
    core.swap_in(_cache(table), element)


@kernel
def _bytes_of(table: Timetable, row: int, only_missing: int) -> int:
    cache, total = _cache(table), 0
    for use in _users(table, row):
        if not (only_missing and is_resident(cache, table.users[use])):
            total += cache.length[table.users[use]]
    return total


@kernel
def _retire(table: Timetable, step: int) -> None:
    """Move to a step. Discard each element past its last use, unless it spans that step."""
    while table.ending_count:
        element = table.ending[table.ending_count - 1]
        if table.phase[element] >= ENDING and not _spans(table, element, step):
            _discard(table, element)
        table.phase[element] = UNLISTED
        table.ending_count -= 1
    _move_to(table, step)


@kernel
def _list_ending(table: Timetable, element: int) -> None:
    table.ending[table.ending_count] = element
    table.ending_count += 1


@kernel
def _load(table: Timetable, step: int) -> None:
    cache, row = _cache(table), _row_of(table, step)
    _move_to(table, step)
    for at in range(table.ending_count):
        element = table.ending[at]
        if table.phase[element] == ENDED and _spans(table, element, step):
            table.phase[element] = ENDING
    _evict(table, _bytes_of(table, row, 1) - room(cache), row, _ANY_POOL)
    for use in _users(table, row):
        if not is_resident(cache, table.users[use]):
            _swap_in(table, table.users[use])
    for use in _users(table, row):
        element = table.users[use]
        if not table.long_lived[element] and _last_step(table, element) == step:
            if table.phase[element] == UNLISTED:
                _list_ending(table, element)
            table.phase[element] = ENDING


@kernel
def _enter(table: Timetable, step: int) -> None:
    table.pinned, row = table.rows, _row_of(table, step)
    _retire(table, step)
    if _cache(table).budget == NO_BUDGET:
        _evict(table, _EVERYTHING, row, _ANY_POOL)
    _load(table, step)
    table.pinned = row


@kernel
def _leave(table: Timetable, completed: int) -> None:
    table.pinned = table.rows
    for at in range(table.ending_count):
        if completed and table.phase[table.ending[at]] == ENDING:
            table.phase[table.ending[at]] = ENDED


@kernel
def _missing_next(table: Timetable) -> int:
    """The bytes that the next step lacks; 0 if the running step fills the budget."""
    budget = _cache(table).budget
    if budget == NO_BUDGET or not 0 < _bytes_of(table, table.pinned, 0) < budget:
        return 0
    return _bytes_of(table, table.passed % table.rows, 1)


@kernel
def _look_ahead(table: Timetable) -> None:
    cache, missing = _cache(table), _missing_next(table)
    if not missing:
        return
    row = table.passed % table.rows
    for at in range(table.ending_count):
        element = table.ending[at]
        if table.phase[element] >= ENDING and not _spans(table, element, table.step[row]):
            missing -= cache.length[element]
    _evict(table, missing - room(cache), row, _ANY_POOL)
    for use in _users(table, row):
        element = table.users[use]
        fits = cache.length[element] <= room(cache)
        if fits and cache.stored[element] and not is_resident(cache, element):
            _swap_in(table, element)


@kernel
def _flush_except(table: Timetable, step: int, pool: int) -> None:
    cache = _cache(table)
    _retire(table, step)
    for element in range(table.elements):
        has_data = cache.stored[element] != 0 or is_resident(cache, element)
        may_end = table.pool[element] == pool and not table.long_lived[element]
        if has_data and may_end and _last_step(table, element) < step:
            _discard(table, element)
    _evict(table, _EVERYTHING, _row_of(table, step), pool)


@kernel
def _restore(table: Timetable, step: int) -> None:
    """Build the queue and the lists from the `position`, `stored` and `phase` of older tables."""
    cache = _cache(table)
    table.now, table.passed = step, _after(table.step, 0, table.rows, step)
    for element in range(table.elements):
        if is_resident(cache, element):
            core.enqueue(cache, element)
            _requeue(table, element)
        if cache.stored[element]:
            _list_in_file(table, element)
        if table.phase[element] != UNLISTED:
            _list_ending(table, element)


@kernel
def _cycle(table: Timetable, prefetch: int) -> None:
    for at in range(table.order_count):
        _enter(table, table.order[at])
        for use in _users(table, table.pinned):
            _cache(table).changed[table.users[use]] |= table.writes[use]
        if prefetch:
            _look_ahead(table)
        _leave(table, 1)


@entry
def run(pointer: int, command: int, first: int, second: int) -> int:
    """Carry out a command, which `Schedule` describes. One entry compiles the kernels once."""
    table = pointer_as(pointer, TIMETABLE)
    if command == ENTER:
        _enter(table, first)
    elif command == LEAVE:
        _leave(table, first)
    elif command == LOAD:
        _load(table, first)
    elif command == LOOK_AHEAD:
        _look_ahead(table)
    elif command == CAN_LOOK_AHEAD:
        return _missing_next(table)
    elif command == FLUSH_EXCEPT:
        _flush_except(table, first, second)
    elif command == VALIDATE:
        _evict(table, _cache(table).length[first] - room(_cache(table)), table.rows, _ANY_POOL)
        _swap_in(table, first)
    elif command == INVALIDATE:
        _invalidate(table, first)
    elif command == DISCARD:
        _discard(table, first)
    elif command == RESTORE:
        _restore(table, first)
    elif command == CYCLE:
        _cycle(table, first)
    return 0
