import pytest

from jitalloc.files.spreadsheet import as_text, from_text


@pytest.mark.parametrize("cell", ["=1+1", "+a", "-a", "@a", " =a", "\t=a", "-1+2", "'=a", "'-5"])
def test_a_formula_is_escaped_and_read_back(cell):
    assert as_text(cell) == "'" + cell
    assert from_text("'" + cell) == cell


@pytest.mark.parametrize("cell", ["", "a=b", "'a", "5", "-5"])
def test_other_text_is_left_alone(cell):
    assert as_text(cell) == from_text(cell) == cell


def test_a_negative_number_that_an_older_sweep_escaped_is_read_back():
    assert from_text("'-5") == "-5"
