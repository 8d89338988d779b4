import io
import os
import shutil

import numpy as np
import pytest

from headrace.artifact.cache import copies
from headrace.artifact.cache.copies import Copies
from headrace.artifact.cache.folder import Folder
from headrace.mapping import FileIdentity

SIZE = (1 << 20) + 3
CONTENT = np.random.default_rng(0).bytes(SIZE)
CHANGED = CONTENT[:5000] + bytes([CONTENT[5000] ^ 1]) + CONTENT[5001:]  # between two samples


class CountedFile(io.FileIO):
    count = 0

    def readinto(self, buffer):
        self.count += (size := super().readinto(buffer))
        return size


class Start:
    """Loads one file, as a new process would."""

    def __init__(self, folder, path, index=None, *, identity=None, is_restored=True):
        keeper = Copies(folder)
        with CountedFile(path) as file:
            self.content = keeper.keep(file, identity or FileIdentity.of(path.stat()), index)
        self.bytes_read = file.count
        if is_restored:
            keeper.remember()


@pytest.fixture(autouse=True)
def _every_shard_is_large(monkeypatch):
    monkeypatch.setattr(copies, "_SAMPLED_FROM", 0)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "cache")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(CONTENT)
    os.utime(tmp_path / "file", (1000, 1000))
    return tmp_path / "file"


def copies_in(folder):
    return [each.path for each in folder.usage() if each.kind == "file"]


def as_in_an_image(*paths):
    for path in paths:
        shutil.copy(path, moved := path.with_name("moved")).replace(path)
        os.utime(path, (1, 1))
        assert not moved.exists()


def test_equal_files_share_one_copy(folder, path):
    starts = [Start(folder, each) for each in (path, shutil.copy(path, path.with_name("other")))]
    assert all(each.content.is_on_disk and each.content[:] == CONTENT for each in starts)
    assert len(copies_in(folder)) == 1


@pytest.mark.posix
def test_a_shard_is_known_by_its_index_and_is_hardly_read(folder, path):
    first = Start(folder, path, "index")
    assert Start(folder, path, "index").bytes_read < SIZE / 10
    as_in_an_image(path, *copies_in(folder))
    warm = Start(folder, path, "index")
    assert warm.bytes_read < SIZE / 10
    assert (warm.content.digest, warm.content[:]) == (first.content.digest, CONTENT)


def test_a_shard_with_a_later_time_is_compared_once(folder, path):
    Start(folder, path, "index")
    path.touch()
    assert Start(folder, path, "index").bytes_read == SIZE
    assert Start(folder, path, "index").bytes_read < SIZE / 10


@pytest.mark.parametrize("indices", [("old", "new"), (None, None)])
def test_a_new_file_is_seen_though_its_size_times_and_inode_are_fixed(folder, path, indices):
    fixed = FileIdentity(1, 2, SIZE, 0, 0)
    old = Start(folder, path, indices[0], identity=fixed)
    path.write_bytes(CHANGED)
    new = Start(folder, path, indices[1], identity=fixed)
    assert (old.content[:], new.content[:]) == (CONTENT, CHANGED)
    assert old.content.digest != new.content.digest


def test_another_shard_under_the_old_index_is_seen(folder, path):
    Start(folder, path, "index")
    path.write_bytes(CHANGED)
    assert Start(folder, path, "index", is_restored=False).content[:] == CHANGED
    path.write_bytes(CONTENT[::-1])
    as_in_an_image(path)
    assert Start(folder, path, "index").content[:] == CONTENT[::-1]


def test_a_shard_that_failed_to_restore_does_not_stand_for_its_index(folder, path):
    path.write_bytes(CHANGED)
    Start(folder, path, "index", is_restored=False)
    path.write_bytes(CONTENT)
    as_in_an_image(path)
    assert Start(folder, path, "index").content[:] == CONTENT


@pytest.mark.parametrize("index", ["index", None])
@pytest.mark.parametrize("damaged", [CHANGED, b"", CONTENT[:-1]], ids=["bit", "empty", "short"])
def test_a_damaged_copy_is_made_again(folder, path, index, damaged):
    Start(folder, path, index)
    [copy] = copies_in(folder)
    later = copy.stat().st_mtime + 1
    copy.chmod(0o600)
    copy.write_bytes(damaged)
    os.utime(copy, (later, later))
    assert Start(folder, path, index).content[:] == CONTENT
    assert copy.read_bytes() == CONTENT


def test_a_model_s_copies_take_at_most_half_the_limit(tmp_path, path):
    folder = Folder(tmp_path / "cache", limit=3 * SIZE)
    (second := tmp_path / "second").write_bytes(CHANGED)
    digests = []
    for _ in range(2):
        keeper = Copies(folder)
        with io.FileIO(path) as one, io.FileIO(second) as other:
            kept = [
                keeper.keep(x, FileIdentity.of(os.fstat(x.fileno())), "i") for x in (one, other)
            ]
        keeper.remember()
        assert [(x.is_on_disk, x[:]) for x in kept] == [(True, CONTENT), (False, CHANGED)]
        digests.append([x.digest for x in kept])
    assert digests[0] == digests[1]
    assert len(copies_in(folder)) == 1
