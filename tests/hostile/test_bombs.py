"""Compressed data that stands for far more than it takes."""

import gzip
import io
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

import headrace
from headrace.data import stored
from headrace.formats.checkpoints import table
from headrace.formats.encoding import masked_crc, varint
from headrace.formats.filesystem import streams
from headrace.formats.records.tfrecord import read_records
from headrace.ir.routine import Routine
from headrace.ops.images.decoding import decode_gif, decode_still
from headrace.ops.parsing.binary import decode_compressed


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(streams, "MAX_INFLATED_BYTES", 1 << 20)


def too_large():
    return pytest.raises(headrace.ResourceExhaustedError, match="inflates to more than")


def test_a_record_is_refused_by_its_header(tmp_path):
    length = struct.pack("<Q", 1 << 40)
    (tmp_path / "r").write_bytes(gzip.compress(length + struct.pack("<I", masked_crc(length))))
    with too_large():
        list(read_records(tmp_path / "r", Routine.run, "GZIP"))


def test_a_line_has_a_limit_but_a_file_has_none(tmp_path, small_limit):
    (tmp_path / "lines").write_bytes(gzip.compress((bytes(600_000) + b"\n") * 4))
    assert sum(map(len, streams.read_lines(tmp_path / "lines", "GZIP"))) == 4
    (tmp_path / "line").write_bytes(gzip.compress(bytes(2 << 20)))
    with too_large():
        list(streams.read_lines(tmp_path / "line", "GZIP"))


@pytest.mark.parametrize(("members", "strings"), [(2, 1), (1, 2)])
def test_all_that_an_op_inflates_counts(small_limit, members, strings):
    noise = np.random.default_rng(0).bytes(600_000)
    packed = gzip.compress(noise)
    assert decode_compressed(np.array(packed, object), compression_type="GZIP").item() == noise
    with too_large():
        decode_compressed(np.array([packed * members] * strings, object), compression_type="GZIP")


def image_file(kind, side=1):
    Image.new("P", (side, side)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_many_frames_on_a_large_canvas():
    small, large = image_file("GIF"), image_file("GIF", 1000)
    bomb = large[:-1] + small[small.index(b"," + bytes(4)) : -1] * 1000 + b";"
    with too_large():
        decode_gif(np.array(bomb, object))


def test_an_image_of_billions_of_pixels():
    png = image_file("PNG")
    header = b"IHDR" + struct.pack(">II", 1 << 16, 1 << 16) + png[24:29]
    bomb = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    with pytest.raises(headrace.InvalidArgumentError, match="cannot have 65536 by 65536"):
        decode_still(np.array(bomb, object), channels=3)


def test_a_snappy_block_that_declares_gigabytes(tmp_path):
    block = varint(1 << 31) + b"\0a\1"
    handles = (varint(0) + varint(len(block) - 1)) * 2
    footer = handles.ljust(40, b"\0") + table.encode_table({})[-8:]
    (tmp_path / "c.index").write_bytes(block + struct.pack("<I", masked_crc(block)) + footer)
    with pytest.raises(headrace.DataLossError, match="impossible size"):
        table.read_table(tmp_path / "c.index")


def test_a_saved_pipeline_is_never_inflated(tmp_path):
    stored.write(stored.Stored(bytes(1 << 20), "y", ["tensor"], {}), tmp_path / "plain")
    with (
        zipfile.ZipFile(tmp_path / "plain") as plain,
        zipfile.ZipFile(tmp_path / "packed", "w", zipfile.ZIP_BZIP2) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    with pytest.raises(headrace.DataLossError, match="compressed"):
        headrace.data.load(tmp_path / "packed")
