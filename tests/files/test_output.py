import os
import signal

import pytest

from jitalloc.files import drafts
from jitalloc.files.output import replacing
from tests.processes import python

KILLED = """
import os, sys
from jitalloc.files import drafts
if sys.argv[2] == "named":
    drafts._open_nameless = lambda folder: None
with drafts.draft_of(sys.argv[1]) as file:
    file.write(b"half")
    os.kill(os.getpid(), 9)
"""


def write(path, data):
    with replacing(path) as file:
        file.write(data)


def test_a_killed_writer_leaves_nothing_where_files_can_be_nameless(tmp_path):
    with drafts._open_nameless(str(tmp_path)) or pytest.skip("this file system cannot"):
        python("-c", KILLED, tmp_path / "out", "nameless", status=-signal.SIGKILL)
    assert os.listdir(tmp_path) == []


def test_the_next_write_removes_the_draft_of_a_killed_writer(tmp_path):
    python("-c", KILLED, tmp_path / "out", "named", status=-signal.SIGKILL)
    assert len(list(tmp_path.glob(".*.part"))) == 1
    write(tmp_path / "out", b"whole")
    assert os.listdir(tmp_path) == ["out"]


def test_a_draft_that_is_being_written_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "_open_nameless", lambda folder: None)
    with replacing(tmp_path / "out") as slow:
        write(tmp_path / "out", b"quick")
        slow.write(b"slow")
    assert (tmp_path / "out").read_bytes() == b"slow"


def test_the_draft_of_another_file_is_removed_only_when_it_is_old(tmp_path):
    old, new, theirs = (tmp_path / f".jitalloc-{x}.part" for x in ("a" * 16, "b" * 24, "mine"))
    for path in (old, new, theirs):
        path.touch()
    for path in (old, theirs):
        os.utime(path, (0, 0))
    write(tmp_path / "out", b"")
    assert set(tmp_path.glob(".*")) == {new, theirs}
