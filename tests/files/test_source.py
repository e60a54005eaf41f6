import bz2
import gzip
import io
import lzma
import os
import subprocess
import sys
import tarfile
import threading
import zipfile

import pyarrow as pa
import pytest

import jitalloc as ja
from jitalloc.files import source
from jitalloc.units import MiB
from tests.formats.common import DATA, events, named, plain, read, refusal

CSV = b"op,id,size\nalloc,7,4096\nfree,7,0\n"
EVENTS = [("alloc", 7, 4096), ("free", 7, 0)]


def zipped(*members):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, data in enumerate(members):
            archive.writestr(f"{number}.csv", data)
    return packed.getvalue()


PACKERS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "zip": zipped,
    "gzip twice": lambda data: gzip.compress(gzip.compress(data)),
}
SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "Latin-1 title": lambda text: f"Résumé du run\n{text}".encode("latin-1"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "colours": lambda text: text.replace("\n", "\x1b[0m\n\x1b[32m").encode(),
}
TEXT_FILES = sorted(
    p.name for p in DATA.iterdir() if p.suffix in (".csv", ".log", ".rep", ".mtrace")
)


@pytest.mark.parametrize("packer", PACKERS)
def test_compression_is_told_by_content(packer):
    assert events(read(PACKERS[packer](CSV))) == EVENTS


@pytest.mark.parametrize("packer", PACKERS)
def test_compressed_data_that_is_cut_short_is_refused(packer):
    packed = PACKERS[packer]((DATA / "bfc.log").read_bytes())
    assert "cut short or damaged" in refusal(packed[:-20])


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", TEXT_FILES)
def test_text_reads_the_same_however_it_is_saved(name, way):
    saved = SAVED[way]((DATA / name).read_text())
    assert plain(read(saved)) == plain(ja.read_trace(DATA / name))


def test_a_crlf_that_spans_two_blocks_is_one_line_end():
    text = b"x" * (MiB + source.HEAD_BYTES - 1) + b"\r\nlast"
    with source.Source(named(text)) as opened:
        assert list(opened.lines())[1:] == [(2, "last")]


@pytest.mark.parametrize("mode", ["rb", "r"])
def test_an_open_file_is_read_from_where_it_stands_and_left_open(tmp_path, mode):
    (tmp_path / "run").write_bytes(b"op,id,size,something else\n" + CSV)
    with open(tmp_path / "run", mode) as file:
        file.readline()
        assert events(ja.read_trace(file)) == EVENTS
        assert not file.closed


def test_a_named_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[gzip.compress(CSV)])
    writer.start()
    assert events(ja.read_trace(pipe)) == EVENTS
    writer.join()


def test_a_binary_file_opened_as_text_is_refused_with_the_fix():
    with (
        open(DATA / "version-1.parquet", encoding="utf-8") as file,
        pytest.raises(ja.TraceError, match="binary mode"),
    ):
        ja.read_trace(file)


@pytest.mark.parametrize("name", ["absent.csv", ".", "a\0b"])
def test_a_path_that_cannot_be_opened_is_a_file_error(tmp_path, name):
    with pytest.raises(ja.FileError, match="cannot read"):
        ja.read_trace(tmp_path / name)


def test_a_disk_that_fails_midway_is_a_file_error():
    class Failing(io.BytesIO):
        def readinto(self, buffer):
            if self.tell():
                raise OSError(5, "Input/output error")
            return super().readinto(buffer)

    with pytest.raises(ja.FileError, match="Input/output error"):
        ja.read_trace(Failing(CSV + b"\n" * MiB))


@pytest.mark.parametrize("thing", [None, 3, b"op,id,size", [1, 2]])
def test_what_is_no_file_or_table_is_an_argument_error(thing):
    with pytest.raises(ja.ArgumentError, match="a path, an open file or a table"):
        ja.read_trace(thing)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "run.csv: the file is empty"),
        (b"Dear diary,\nnothing today.\n", "not a trace in any known format"),
        (zipped(CSV, CSV), "not 2 files"),
        (gzip.compress(gzip.compress(PACKERS["gzip twice"](CSV))), "limit of 3 times"),
        (CSV + b"x" * (4 * MiB + 1), "longer than the limit of 4 MiB"),
        (CSV + b"x" * (4 * MiB + 1) + b"\n", "longer than the limit of 4 MiB"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_trace_is_refused_with_the_cause(data, problem):
    assert problem in refusal(data)


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "vast", "wb") as file:
        file.truncate(source.MAX_BYTES + 1)
    with pytest.raises(ja.TraceError, match="larger than the limit of 64 GiB"):
        ja.read_trace(tmp_path / "vast")


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
@pytest.mark.parametrize("start", [CSV, b"PAR1", b'{"traceEvents": ['])
def test_a_decompression_bomb_is_refused_under_a_memory_cap(tmp_path, start):
    (tmp_path / "bomb").write_bytes(bz2.compress(start) + bz2.compress(b"\n" * 8 * MiB) * 4096)
    script = """
import resource, sys, jitalloc as ja, pyarrow.csv, pyarrow.parquet
pyarrow.set_cpu_count(2)
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**31,) * 2)
ja.read_trace(sys.argv[1])
"""
    command = [sys.executable, "-c", script, tmp_path / "bomb"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "TraceError: bomb: it unpacks to more than the limit of 500 times" in run.stderr


def test_a_small_csv_is_read_without_pyarrow_or_msgspec():
    script = "import sys, jitalloc; jitalloc.read_trace(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, DATA / "small.csv"], text=True)
    assert not {"pyarrow", "msgspec", "pandas"} & set(loaded.split())


def test_what_a_desktop_adds_to_a_zipped_folder_is_passed_over():
    packed = io.BytesIO(zipped(CSV))
    with zipfile.ZipFile(packed, "a") as archive:
        for name in ("run/.DS_Store", "__MACOSX/run/._0.csv", "Thumbs.db", "run/desktop.ini"):
            archive.writestr(name, "x")
    assert events(read(packed.getvalue())) == EVENTS


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_archive_is_refused_as_one(mode, format):
    packed, member = io.BytesIO(), tarfile.TarInfo("run.csv")
    member.size = len(CSV)
    with tarfile.open(fileobj=packed, mode=mode, format=format) as archive:
        archive.addfile(member, io.BytesIO(CSV))
    assert "it is a tar archive" in refusal(packed.getvalue())
