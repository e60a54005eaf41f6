import pytest

import jitalloc as ja
from jitalloc.units import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 2**29), (" 1.5 gib", 3 * 2**29), ("2GB", 2 * 10**9), ("4K", 4096), ("1e3", 1000)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("size", ["", "1.5", "-1", "2 PiB", "1,5 GiB", "3 apples", float("inf")])
def test_anything_else_is_refused_by_name(size):
    with pytest.raises(ja.ArgumentError, match="capacity must be"):
        parse_size(size, "capacity")


def test_sizes_are_printed_in_the_largest_unit_that_they_fill():
    sizes = [0, 1023, 1024, 100 * 2**20, int(1.3 * 2**30)]
    assert list(map(format_size, sizes)) == ["0 B", "1023 B", "1 KiB", "100 MiB", "1.3 GiB"]
