"""Files read a block at a time, so that memory does not grow with their size."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterable, Iterator

from headrace.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.filesystem.snapshot import Readable

BLOCK_SIZE = 1 << 19
WINDOW_BITS = {"ZLIB": zlib.MAX_WBITS, "GZIP": zlib.MAX_WBITS + 16}

MAX_INFLATED_BYTES = 1 << 30
"""What compressed data may become in one piece: a line, a record, an op's result."""


def require_inflatable(size: int, what: object) -> None:
    if size > MAX_INFLATED_BYTES:
        raise ResourceExhaustedError(f"{what} inflates to more than {MAX_INFLATED_BYTES:,} bytes")


def read_blocks(path: Readable, compression: str = "") -> Iterator[bytes]:
    """The content, inflated. No block is empty."""
    if compression == "SNAPPY":
        yield from filter(None, _snappy_blocks(path))
        return
    if compression and compression not in WINDOW_BITS:
        raise InvalidArgumentError(
            f"the compression is '', ZLIB, GZIP or SNAPPY, not {compression!r}"
        )
    with translate_os_errors(path), path.open("rb", buffering=0) as file:
        blocks = iter(functools.partial(file.read, BLOCK_SIZE), b"")
        yield from filter(None, _inflated(blocks, path, compression)) if compression else blocks


def _snappy_blocks(path: Readable) -> Iterator[bytes]:
    """Each follows its length, which is big-endian."""
    import cramjam

    with translate_os_errors(path), path.open("rb") as file:
        while head := file.read(4):
            require_inflatable(length := int.from_bytes(head, "big"), f"{path}: a block")
            try:
                require_inflatable(
                    cramjam.snappy.decompress_raw_len(block := file.read(length)), path
                )
                yield bytes(cramjam.snappy.decompress_raw(block))
            except cramjam.DecompressionError as error:
                raise DataLossError(f"{path}: the SNAPPY stream is damaged: {error}") from None


def _inflated(blocks: Iterable[bytes], path: Readable, compression: str) -> Iterator[bytes]:
    stream, offset = None, 0
    try:
        for data in blocks:
            while data:
                if stream is None or stream.eof:  # gzip files may be joined end to end
                    stream = zlib.decompressobj(WINDOW_BITS[compression])
                yield (block := stream.decompress(data, BLOCK_SIZE))
                offset += len(block)
                data = stream.unused_data if stream.eof else stream.unconsumed_tail
        if stream is not None and not stream.eof:
            yield (block := stream.flush())
            offset += len(block)
            if not stream.eof:
                raise zlib.error("it is cut short")
    except zlib.error as error:
        where = f"{path}: the {compression} stream is damaged after offset {offset}"
        raise DataLossError(f"{where}: {error}") from None


def read_lines(path: Readable, compression: str = "") -> Iterator[list[bytes]]:
    """Several at a time. As in TensorFlow, every carriage return is dropped."""
    unfinished: list[bytes] = []
    length = 0
    for block in read_blocks(path, compression):
        *lines, rest = block.replace(b"\r", b"").split(b"\n")
        if lines:
            lines[0], unfinished = b"".join([*unfinished, lines[0]]), []
            yield lines
        unfinished.append(rest)
        length = len(rest) + (0 if lines else length)
        if compression:
            require_inflatable(length, f"{path}: a line")
    if last := b"".join(unfinished):
        yield [last]
