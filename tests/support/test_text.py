import pytest

from jitalloc.support.text import Table, as_html, as_text

MARKUP = "[/b] [red]x :smile: \x1b[0m <b>"


@pytest.mark.parametrize(
    "section", [MARKUP, Table([[MARKUP]]), Table([], [MARKUP])], ids=["paragraph", "cell", "header"]
)
def test_text_is_never_read_as_markup_or_as_a_terminals_commands(section):
    assert as_text([section]) == "[/b] [red]x :smile: \ufffd[0m <b>"
    assert ">[/b] [red]x :smile: \ufffd[0m &lt;b&gt;<" in as_html([section])
