import errno
import os
import stat

import numpy as np
import pytest

from jitalloc.errors import ArgumentError, BoundsError, FileError, StateError
from jitalloc.pools import SwapDevice
from jitalloc.units import KiB, MiB
from tests.pools.support import linux, open_files


@pytest.fixture(params=[True, False], ids=["memmap", "calls"])
def started(request):
    def start(folder, size, name="pool"):
        device = SwapDevice(name, folder, memmap=request.param)
        device.start(size)
        return device

    return start


def put(device, offset, values):
    buffer = device.get_buffer(offset, len(values))
    buffer[:] = values
    device.put_buffer(buffer)


def test_what_is_put_is_got_and_the_rest_is_zero(started, tmp_path):
    device = started(tmp_path, 8)
    put(device, 3, [7, 8, 9])
    assert device.get_buffer(0, 8).tolist() == [0, 0, 0, 7, 8, 9, 0, 0]


def test_read_and_write_can_be_skipped(started, tmp_path):
    device = started(tmp_path, 2)
    put(device, 0, [1, 2])
    buffer = device.get_buffer(0, 2, read=False)
    assert buffer.tolist() == [0, 0]
    device.put_buffer(buffer, write=False)
    assert (device.bytes_read, device.bytes_written) == (2, 2)
    assert device.get_buffer(0, 2).tolist() == [1, 2]


def test_an_unchanged_buffer_is_not_written(started, tmp_path):
    device = started(tmp_path, 5 * MiB)
    put(device, 3, np.random.default_rng(0).integers(1, 256, 4 * MiB + 5))
    device.put_buffer(device.get_buffer(3, 4 * MiB + 5))
    assert device.bytes_written == 4 * MiB + 5


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize(
    "at", [0, 4 * KiB - 1, 4 * KiB, 256 * KiB, 2 * MiB - 4, 2 * MiB - 3, 2 * MiB, 4 * MiB + 4]
)
def test_one_changed_bit_is_written_wherever_it_lies(started, tmp_path, offset, at):
    device = started(tmp_path, 5 * MiB)
    buffer = device.get_buffer(offset, 4 * MiB + 5)
    buffer[at] = 1
    device.put_buffer(buffer)
    assert np.flatnonzero(device.get_buffer(0, 5 * MiB)).tolist() == [offset + at]
    assert device.bytes_written <= len(buffer) - at + 256 * KiB


def test_use_before_start_and_after_finish_is_an_error(tmp_path):
    device = SwapDevice("pool", tmp_path)
    with pytest.raises(StateError, match="not started"):
        device.get_buffer(0, 1)
    device.start(4)
    with pytest.raises(StateError, match="already started"):
        device.start(4)
    buffer = device.get_buffer(0, 4)
    device.finish()
    device.finish()
    with pytest.raises(StateError, match="not started"):
        device.put_buffer(buffer)
    assert buffer.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("offset", "size", "error"),
    [(0, 11, BoundsError), (10, 1, BoundsError), (-1, 2, ArgumentError), (0, 0, ArgumentError)],
)
def test_a_range_outside_the_file_is_an_error(started, tmp_path, offset, size, error):
    with pytest.raises(error):
        started(tmp_path, 10).get_buffer(offset, size)


def test_an_unknown_buffer_is_an_error(started, tmp_path):
    device = started(tmp_path, 4)
    buffer = device.get_buffer(0, 4)
    device.put_buffer(buffer)
    for stranger in (buffer, np.zeros(4, np.uint8), started(tmp_path, 4).get_buffer(0, 4), None):
        with pytest.raises(ArgumentError, match="not from this swap device"):
            device.put_buffer(stranger)


@linux
def test_the_file_is_private_reserved_and_named_after_pool_and_process(started, tmp_path):
    device = started(tmp_path, MiB, "weights")
    [(name, link)] = open_files(tmp_path).items()
    assert name == device.path.name
    assert name.startswith(f"weights-{os.getpid()}-")
    assert stat.S_IMODE(link.stat().st_mode) == 0o600
    assert link.stat().st_blocks * 512 >= MiB
    device.finish()
    assert not open_files(tmp_path)


def test_an_empty_path_is_the_current_folder(started, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert started("", 1).path.parent == tmp_path


def test_a_name_cannot_lead_out_of_the_folder(started, tmp_path):
    assert started(tmp_path, 1, "../layers/0" * 100).path.parent == tmp_path


def test_a_file_of_the_same_name_is_left_alone(started, tmp_path):
    stem, serial = started(tmp_path, 1).path.stem.rsplit("-", 1)
    other = tmp_path / f"{stem}-{int(serial) + 1}.swap"
    other.write_text("mine")
    put(started(tmp_path, 1), 0, [1])
    assert other.read_text() == "mine"


@linux
def test_space_is_reserved_where_there_is_no_fallocate(started, tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    monkeypatch.setattr(os, "posix_fallocate", unsupported)
    devices = [started(tmp_path, 3 * MiB + 1)]
    monkeypatch.delattr(os, "posix_fallocate")
    devices.append(started(tmp_path, 3 * MiB + 1))
    for device in devices:
        status = open_files(tmp_path)[device.path.name].stat()
        assert status.st_size == 3 * MiB + 1 <= status.st_blocks * 512


@linux
def test_a_file_that_is_cut_short_gives_an_error(started, tmp_path):
    device = started(tmp_path, MiB)
    os.truncate(open_files(tmp_path)[device.path.name], 10)
    with pytest.raises(FileError, match="cut short"):
        device.get_buffer(0, MiB)
