import os
import stat
import threading
from pathlib import Path

import pytest
from kills import contents, states_during

from headrace import errors
from headrace.formats.filesystem.drafts import replacing_in, write_file

OLD = {"a": b"old a", "part/b": b"old b", "part/c.0": b"old c", "part/mine": b"1", "mine": b"2"}
NEW = {"a": b"new a", "part/b": b"new b", "part/c.1": b"new c", "other/d": b"new d"}
MERGED = {"part/mine": b"1", "mine": b"2"} | NEW


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write(folder, files=NEW, inputs=()):
    with replacing_in(folder, inputs, lambda name: name.stem == "c") as draft:
        fill(draft, files)


def listing(folder):
    return {str(path.relative_to(folder)): path.is_symlink() for path in folder.rglob("*")}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("before", "after"), [(OLD, MERGED), ({}, NEW)], ids=["over", "first"])
def test_a_kill_leaves_the_old_folder_or_the_new_one(tmp_path, before, after):
    (tmp_path / "top").mkdir()
    folder = fill(tmp_path / "top" / "out", before)
    states = states_during(lambda: write(folder), tmp_path / "top")
    assert len(states) > 5
    assert contents(folder) == after
    for top in states:
        assert contents(top / "out") in (before, after)
        write(top / "out")
        assert listing(top) == listing(tmp_path / "top")
        assert contents(top / "out") == after


def test_a_kill_while_tidying_up_after_another_changes_nothing(tmp_path):
    folder = fill(tmp_path / "out", OLD)
    states = states_during(lambda: write(folder), folder)
    linked = [each for each in states if (each / "part/b").is_symlink()]
    for first in linked[0], linked[-1]:
        left = contents(first)
        for second in states_during(lambda first=first: write(first, {"e": b"e"}), first):
            assert contents(second) in (left, left | {"e": b"e"})


def test_a_kill_leaves_the_old_file_or_the_new_one(tmp_path):
    folder = fill(tmp_path / "top", {"out": b"old"})
    for top in states_during(lambda: write_file(b"new", folder / "out"), folder):
        assert (top / "out").read_bytes() in (b"old", b"new")
        write_file(b"next", top / "out")
        assert listing(top) == {"out": False}


def test_permissions_stay_and_the_folder_is_the_same_one(tmp_path):
    folder = fill(tmp_path / "out", OLD)
    modes = {".": 0o750, "part": 0o700, "a": 0o440, "part/b": 0o600, "part/c.0": 0o604}
    for name, bits in modes.items():
        (folder / name).chmod(bits)
    inode, modes["part/c.1"] = folder.stat().st_ino, modes.pop("part/c.0")
    write(folder)
    write_file(b"again", folder / "a")
    assert {name: mode(folder / name) for name in modes} == modes
    assert folder.stat().st_ino == inode


def test_a_private_part_is_private_at_every_step(tmp_path):
    folder = fill(tmp_path / "out", OLD)
    (folder / "part").chmod(0o700)
    for state in states_during(lambda: write(folder), folder):
        for path in state.rglob("b"):
            above = [each for each in path.parents if each.is_relative_to(state)]
            assert not all(mode(each) & 0o011 for each in above)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_stays(tmp_path):
    os.chown(fill(tmp_path, {"a": b"old"}) / "a", 123, 456)
    write_file(b"new", tmp_path / "a")
    write(tmp_path)
    assert ((tmp_path / "a").stat().st_uid, (tmp_path / "a").stat().st_gid) == (123, 456)


def test_a_link_to_the_destination_stays(tmp_path):
    folder = fill(tmp_path / "out", OLD)
    (tmp_path / "latest").symlink_to("out")
    (tmp_path / "file").symlink_to("out/mine")
    write(tmp_path / "latest")
    write_file(b"3", tmp_path / "file")
    assert contents(folder) == MERGED | {"mine": b"3"}


def test_what_a_link_in_the_folder_leads_to_stays(tmp_path):
    shared = fill(tmp_path / "shared", OLD)
    (folder := tmp_path / "out").mkdir()
    (folder / "a").symlink_to("../shared/a")
    (folder / "part").symlink_to("../shared/part")
    with pytest.raises(errors.AlreadyExistsError, match="is a link"):
        write(folder)
    (folder / "part").unlink()
    write(folder)
    assert (contents(folder), contents(shared)) == (NEW, OLD)


def test_a_linked_folder_that_needs_no_change_stays(tmp_path):
    shared = fill(tmp_path / "shared", {"d": b"new d", "more": b"mine"})
    (fill(tmp_path / "out", OLD) / "other").symlink_to(shared)
    write(tmp_path / "out")
    assert (tmp_path / "out" / "other").readlink() == shared
    assert (tmp_path / "out" / "a").read_bytes() == b"new a"


@pytest.mark.parametrize("obstacle", ["a/file", "part"])
def test_a_file_and_a_folder_do_not_replace_each_other(tmp_path, obstacle):
    before = listing(fill(tmp_path, {obstacle: b"mine"}))
    with pytest.raises(errors.AlreadyExistsError):
        write(tmp_path)
    assert listing(tmp_path) == before


@pytest.mark.parametrize("name", ["a", "part/c.0"])
def test_an_input_is_neither_replaced_nor_removed(tmp_path, name):
    folder = fill(tmp_path / "out", OLD)
    (tmp_path / "input").symlink_to(folder / name)
    with pytest.raises(errors.InvalidArgumentError):
        write(folder, inputs=[tmp_path / "input"])
    assert contents(folder) == OLD


def test_an_interruption_halfway_brings_back_the_old_files(tmp_path, monkeypatch):
    before, hardlink_to = listing(fill(tmp_path, OLD | {"other/mine": b""})), Path.hardlink_to

    def interrupted(path, target):
        if path.name == "b":
            raise KeyboardInterrupt
        hardlink_to(path, target)

    monkeypatch.setattr(Path, "hardlink_to", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path)
    assert (listing(tmp_path), contents(tmp_path)) == (before, OLD | {"other/mine": b""})


@pytest.mark.parametrize("kind", ["symlink_to", "hardlink_to"])
def test_a_file_system_without_links(tmp_path, monkeypatch, kind):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(Path, kind, refuse)
    write(fill(tmp_path, OLD))
    assert contents(tmp_path) == MERGED


def test_a_switch_that_came_with_a_download_fetches_no_file(tmp_path):
    secret, folder = fill(tmp_path / "secret", {"key": b"mine"}), tmp_path / "out"
    (switch := folder / ".headrace-switch").mkdir(parents=True)
    (switch / "old").symlink_to(secret)
    (switch / "current").symlink_to("old")
    (folder / "key").symlink_to(".headrace-switch/current/key")
    write(folder)
    assert (contents(folder), contents(secret)) == (NEW, {"key": b"mine"})


def test_writers_take_turns(tmp_path):
    results = [dict.fromkeys(NEW, bytes([number])) for number in range(6)]
    all_written, finished = threading.Barrier(len(results), timeout=60), []

    def writer(files):
        with replacing_in(tmp_path / "out") as draft:
            fill(draft, files)
            all_written.wait()
        finished.append(files)

    threads = [threading.Thread(target=writer, args=[files]) for files in results]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert len(finished) == len(results)
    assert contents(tmp_path / "out") in results
    assert listing(tmp_path).keys() == {"out", "out/part", "out/other", *(f"out/{x}" for x in NEW)}


def test_the_longest_name(tmp_path):
    write_file(b"new", tmp_path / ("x" * 255))
    assert contents(tmp_path) == {"x" * 255: b"new"}
