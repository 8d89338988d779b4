import errno
import os
import stat
import sys

import numpy as np
import pytest

import headrace
from headrace import dtypes
from headrace.artifact.cache import entry, keys, source
from headrace.artifact.cache.folder import Folder, configured_folder
from headrace.mapping import mapped_file
from headrace.platforms import system

LARGE = np.arange(1 << 13, dtype=np.float32)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "new" / "cache")


def test_arrays_come_back_read_only_and_the_large_ones_mapped(folder, monkeypatch):
    monkeypatch.setattr(entry, "_CHUNK", 1000)
    arrays = [
        LARGE,
        LARGE.reshape(1, 4, 64, 32).transpose(0, 1, 3, 2),
        np.array(3, np.int64),
        np.zeros((0, 3), bool),
        np.array([[b"a\0"], [b""]], object),
        np.ones(3, dtypes.bfloat16()),
        np.ones(3, dtypes.from_name("quint8")),
    ]
    assert folder.put("x", [*arrays, np.broadcast_to(np.float32([1, 2]), (10**9, 2))])
    *found, splat = folder.get("x")
    for got, want in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
        assert dtypes.name(got.dtype) == dtypes.name(want.dtype)
        assert not got.flags.writeable
    assert found[0].dtype is dtypes.FLOAT32
    assert mapped_file(found[0]) is not None
    assert (splat.shape, splat[-1].tolist()) == ((10**9, 2), [1, 2])


def test_damage_anywhere_is_noticed(folder):
    folder.put("x", ["text", LARGE])
    [(_, size, path)] = folder.usage()
    sound = path.read_bytes()
    places = [0, LARGE.nbytes // 2, *range(LARGE.nbytes - 1, size)]
    flipped = (sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in places)
    for content in (b"", sound[:9], sound[:-1], sound + b"\0", *flipped):
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        path.chmod(system.SEALED_MODE)
        assert folder.get("x") is None
        assert not path.exists()


def test_an_entry_under_another_name_is_refused(folder):
    folder.put("x", 1)
    (folder.path / "x.entry").rename(folder.path / "y.entry")
    assert folder.get("y") is None


@pytest.mark.posix
def test_it_is_private_and_trusts_nothing_that_others_can_write(folder):
    folder.put("x", 1)
    [(_, _, path)] = folder.usage()
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (folder.root, folder.path, path)]
    assert modes == [0o700, 0o700, 0o400]
    path.chmod(0o666)
    assert folder.get("x") is None
    folder.path.chmod(0o777)
    assert not folder.put("y", 1)


def test_the_least_lately_used_go_first(tmp_path):
    folder = Folder(tmp_path, limit=int(3.5 * LARGE.nbytes))
    for age, name in enumerate("abc"):
        folder.put(name, LARGE)
        os.utime(folder.path / f"{name}.entry", (age, age))
    abandoned = folder.path / "z.unfinished"
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    folder.get("a")
    folder.put("d", LARGE)
    assert not folder.put("huge", np.tile(LARGE, 4))
    assert sorted(path.stem for path in folder.path.iterdir()) == ["a", "c", "d"]


def test_using_a_large_entry_counts_and_does_not_touch_it(tmp_path):
    large = np.tile(LARGE, 32)
    folder = Folder(tmp_path, limit=int(2.5 * large.nbytes))
    for age, name in enumerate("ab"):
        folder.put(name, large)
        os.utime(folder.path / f"{name}.entry", (age, age))
    folder.get("a")
    folder.put("c", large)
    assert sorted(each.path.stem for each in folder.usage()) == ["a", "c"]
    assert (folder.path / "a.entry").stat().st_mtime == 0
    folder.clear()
    assert not list(folder.path.iterdir())


def test_the_source_is_known_by_content_alone(tmp_path):
    def digest(name, text, time):
        (file := tmp_path / name / "ops" / "a.py").parent.mkdir(parents=True)
        file.write_text(text)
        os.utime(file, (time, time))
        return source.content_digest(str(tmp_path / name))

    assert digest("one", "x = 1", 1) == digest("other", "x = 1", 99) != digest("new", "x = 2", 1)


def test_the_whole_package_counts_as_source():
    assert source.content_digest(headrace.__path__[0]) == keys._source()


@pytest.mark.posix
def test_an_edit_changes_the_stamp_whatever_time_it_claims(tmp_path):
    (file := tmp_path / "a.py").write_text("x = 1")
    before, status = source.stamp_of(str(tmp_path)), file.stat()
    assert source.stamp_of(str(tmp_path)).digest == before.digest
    (other := tmp_path / "other").write_text("x = 2")
    os.utime(other.replace(file), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert source.stamp_of(str(tmp_path)).digest != before.digest


@pytest.mark.parametrize("is_settled", [True, False])
def test_the_source_is_read_once_for_each_settled_stamp(monkeypatch, is_settled):
    reads = []
    monkeypatch.setattr(source, "ON_IMPORT", source.ON_IMPORT._replace(is_settled=is_settled))
    monkeypatch.setattr(source, "content_digest", lambda _: reads.append(1) or "content")
    assert [keys._source.__wrapped__() for _ in range(2)] == ["content"] * 2
    assert len(reads) == (1 if is_settled else 2)


def test_a_process_that_outlives_an_upgrade_adds_nothing(folder, monkeypatch):
    monkeypatch.setattr(source, "ON_IMPORT", source.Stamp("as it was on import", True))
    assert not folder.put("x", 1)


def test_a_failed_write_leaves_the_old_entry_and_nothing_else(folder):
    def fill(writer):
        writer.add(LARGE)
        raise OSError(errno.ENOSPC, "full")

    folder.put("x", 1)
    assert not folder.write("x", fill)
    assert (folder.get("x"), len(folder.usage())) == (1, 1)


def test_the_environment_chooses_the_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HEADRACE_CACHE", "off")
    assert configured_folder() is None
    monkeypatch.delenv("HEADRACE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HEADRACE_CACHE_SIZE", "1.5gb")
    assert configured_folder().limit == 1_500_000_000
    assert "headrace" in configured_folder().root.parts
    assert configured_folder().root == tmp_path / "headrace" or sys.platform != "linux"
    monkeypatch.setenv("HEADRACE_CACHE_SIZE", "lots")
    with pytest.raises(headrace.InvalidArgumentError, match="500M"):
        configured_folder()
