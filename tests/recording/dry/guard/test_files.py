import io
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest

from jitalloc.errors import StateError
from jitalloc.recording.dry.guard import landlock, overlay, python_calls
from jitalloc.recording.dry.guard.child import trace_script
from jitalloc.recording.dry.run import dry_run
from tests.conftest import absent, need
from tests.processes import python
from tests.recording.dry.common import files_in

HERE = Path(__file__).parent
NOBODY = 65534


@pytest.fixture(autouse=True)
def kept(torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("kept.txt").write_text("kept")
    return Path("kept.txt")


@pytest.fixture
def confined():
    if not landlock.is_available():
        absent("the kernel has no Landlock")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    for library in ("torch", "h5py", "tokenizers", "safetensors"):
        need(library)
    folder = tmp_path_factory.mktemp("written")
    python(HERE / "writers.py", 1, cwd=folder)
    (folder / "read-only.txt").touch(0o444)
    return folder


@pytest.mark.parametrize("user", sorted({os.getuid(), os.getuid() or NOBODY}))
def test_a_job_reads_back_what_it_wrote_and_every_file_is_as_it_was(confined, written, user):
    with tempfile.TemporaryDirectory() as home:
        folder, temporary = shutil.copytree(written, f"{home}/job", True), Path(home, "tmp")
        temporary.mkdir()
        for path in (home, *files_in(home)):
            os.lchown(path, user, -1)
        before = files_in(folder)
        done = python(HERE / "both_forms.py", user, cwd=folder, HOME=home, TMPDIR=temporary)
        assert "read back 2" in done.stderr  # the script's
        assert done.stdout.splitlines() == ["read back 2"] + ["denied"] * (2 if user else 0)
        assert files_in(folder) == before
        assert not list(temporary.glob("dry-*"))


@pytest.mark.parametrize(
    "change",
    [
        lambda: io.FileIO("kept.txt", "w"),
        lambda: open("kept.txt", "a"),  # noqa: SIM115
        lambda: os.execv(sys.executable, ["python", "-c", "raise SystemExit(9)"]),
    ],
    ids=["unwrapped", "too large to copy", "exec"],
)
def test_a_change_that_cannot_be_redirected_is_refused_and_remembered(kept, monkeypatch, change):
    monkeypatch.setattr(overlay, "MOST_COPIED", 3)
    with dry_run() as run, suppress(StateError):
        change()
    (refusal,) = run.trace.origin.coverage.refusals
    assert refusal.startswith(__file__)
    assert kept.read_text() == "kept"


def test_a_file_too_large_to_copy_can_be_replaced_moved_and_deleted(kept, monkeypatch):
    monkeypatch.setattr(overlay, "MOST_COPIED", 3)
    with dry_run():
        assert kept.rename("moved.txt").read_text() == "kept"
        Path("moved.txt").write_text("new")
        os.remove("moved.txt")
        assert os.listdir() == []
    assert os.listdir() == ["kept.txt"]


def test_a_database_too_large_to_copy_can_be_read(monkeypatch):
    monkeypatch.setattr(python_calls, "MOST_COPIED", 3)
    with closing(sqlite3.connect("data.db")) as database:
        database.execute("create table rows as select 7")
    before = files_in(".")
    with dry_run() as run, closing(sqlite3.connect("data.db")) as database:
        assert database.execute("select * from rows").fetchall() == [(7,)]
        with pytest.raises(sqlite3.DatabaseError):
            database.execute("delete from rows")
    assert len(run.trace.origin.coverage.refusals) == 1
    assert files_in(".") == before


def test_shared_memory_is_not_a_file():
    with dry_run(), closing(SharedMemory(create=True, size=10)) as memory:
        memory.unlink()
        assert memory.size == 10


def test_a_job_can_work_in_a_folder_that_it_made_and_import_from_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "run")
    with dry_run():
        os.mkdir("run")
        os.chdir("run")
        Path("generated_settings.py").write_text(f"TEXT = {Path('../kept.txt').read_text()!r}")
        assert (Path.cwd(), __import__("generated_settings").TEXT) == (tmp_path / "run", "kept")
    del sys.modules["generated_settings"]
    assert (Path.cwd(), os.listdir()) == (tmp_path, ["kept.txt"])


def test_a_file_that_was_open_before_keeps_only_what_is_written_outside_the_block(kept):
    with open(kept, "a") as file:
        file.write(" before")
        with dry_run():
            print(" inside", end="", file=file, flush=True)
            assert kept.read_text() == "kept before inside"
        file.write(" after")
    assert kept.read_text() == "kept before after"


def test_only_a_log_handler_from_before_the_block_writes_afterwards(kept):
    logger, older = logging.getLogger(__name__), logging.FileHandler("older.log", delay=True)
    logger.addHandler(older)
    with dry_run():
        logger.addHandler(logging.FileHandler(kept, "w", delay=True))
    with dry_run():
        logger.error("inside")
    logger.error("after")
    logger.removeHandler(older)
    older.close()
    assert (kept.read_text(), Path("older.log").read_text()) == ("kept", "after\n")


def test_a_thread_that_saves_in_the_background_is_waited_for(kept):
    thread = threading.Thread(target=lambda: time.sleep(0.3) or kept.write_text("lost"))
    with dry_run():
        thread.start()
    thread.join()
    assert kept.read_text() == "kept"


def test_a_program_that_fails_to_write_gets_a_note_and_later_ones_are_free(confined, kept):
    with dry_run() as run:
        assert subprocess.check_output(["cat", "kept.txt"]) == b"kept"
        subprocess.run(["rm", "kept.txt"], stderr=subprocess.DEVNULL)
    assert any("rm kept.txt" in note for note in run.trace.origin.notes)
    subprocess.run(["rm", "kept.txt"], check=True)


def test_a_job_can_save_in_folders_that_it_asked_the_shell_for(confined):
    with dry_run():
        assert os.system("mkdir -p out/lr=0.1 logs") == 0
        Path("out/lr=0.1/last.pt").touch()
        assert sorted(os.listdir()) == ["kept.txt", "logs", "out"]
        assert os.system("mkdir -p kept.txt") != 0
    assert os.listdir() == ["kept.txt"]


def test_without_landlock_no_program_starts(kept, monkeypatch):
    monkeypatch.setattr(landlock, "is_available", lambda: False)
    with dry_run(), pytest.raises(PermissionError, match="Landlock"):
        subprocess.run(["rm", "kept.txt"])
    assert kept.exists()


def test_a_script_leaves_nothing_in_the_process_that_asked_for_its_trace(kept):
    Path("job.py").write_text(
        "import os, sys, torch\nos.environ['OF_THE_JOB'] = '1'\n"
        "torch.empty(int(sys.argv[1]), device='cuda')"
    )
    traces = [trace_script("job.py", [size], steps=None, workspace=0) for size in ("10", "20")]
    assert [trace.size[0] for trace in traces] == [40, 80]
    assert "OF_THE_JOB" not in os.environ
