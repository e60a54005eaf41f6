import pytest

from jitalloc.formats.protocol import BatchFormat, Format
from jitalloc.formats.registry import FORMATS


@pytest.mark.parametrize("entry", FORMATS, ids=lambda entry: entry.module)
def test_each_format_provides_what_its_row_promises(entry):
    assert isinstance(entry.load(), Format)
    assert isinstance(entry.load(), BatchFormat) == bool(entry.suffixes)
