"""Chooses the register tile and the cache blocks of a matrix multiplication."""

from __future__ import annotations

from dataclasses import dataclass

from headrace.backends.cpu.codegen.assembler import Module
from headrace.backends.cpu.microkernels.instructions import MultiplyAdd
from headrace.backends.cpu.target import Target
from headrace.dtypes import DType
from headrace.ir import sizes
from headrace.ir.sizes import Size

_BLOCK_BYTES = 16 * 1024
_MAX_ROWS = 8  # each row takes a general register for its address
_WEIGHTS_BIAS = 6  # weights arrive in a prefetched stream, and another core's results do not


def panel_width(columns: Size, dtype: DType, target: Target) -> int:
    """Columns in a packed panel. The rows have no say, so all programs can share the packing."""
    lanes = target.lanes(dtype)
    counts = (2, 3, 1) if target.registers == 16 else (3, 4, 2, 1)
    if not isinstance(columns, int):
        return 2 * lanes

    def cost(count: int) -> float:
        padded = -(-columns // (count * lanes)) * count * lanes
        return padded * (1.4 if count == 1 else 1 + 0.02 * counts.index(count))

    return min(counts, key=cost) * lanes


@dataclass(frozen=True)
class Tiling:
    rows: int
    panels: int
    """The register tile. It spans several panels only where there are too few rows to fill it."""
    block_rows: int
    block_panels: int
    """One task: the tiles whose results wait in cache for the epilogue."""
    columns_outermost: bool


def tiling(
    rows: Size,
    panels: Size,
    depth: int,
    width: int,
    left_bytes: int,
    batches: int,
    instruction: MultiplyAdd,
    module: Module,
    *,
    has_weights: bool,
    rows_lead: bool,
) -> Tiling:
    """`left_bytes` is the memory that one batch's rows span, where windows overlap.

    `rows_lead` says that the rows, and not the batch, are outermost in memory.
    """
    dtype, target = instruction.sums, module.target
    vectors = width // target.lanes(dtype)
    accumulators = target.registers - vectors - 1 - instruction.temporaries
    most = min(accumulators // vectors, _MAX_ROWS)
    tile_rows = _tile_rows(rows, most)
    row_count = max(sizes.hint(rows), 1 if isinstance(rows, int) else 4 * most)
    panel_count = max(sizes.hint(panels), 1)
    tile_panels = max(min(8 // (tile_rows * vectors), panel_count), 1)

    first_cache, second_cache = target.caches
    panel_bytes = depth * width * instruction.group * instruction.right.itemsize
    if panel_bytes * panel_count <= first_cache // 2 or tile_rows == row_count:
        wanted_panels = min(panel_count, 512 // width)
    else:
        wanted_panels = max(64 // width, 1)
    room = _BLOCK_BYTES // (min(wanted_panels, panel_count) * width * dtype.itemsize)
    in_cache = 3 * second_cache // 8 * row_count // max(left_bytes, 1)
    # Threads split the outermost blocks. By rows, each finds its inputs in its own cache, where the
    # last kernel left them; by columns, each fetches only its share of the weights.
    activations = left_bytes + row_count * panel_count * width * dtype.itemsize
    bias = _WEIGHTS_BIAS if has_weights else 1
    columns_outermost = panel_bytes * panel_count > bias * activations
    limit = max(min(room, in_cache), 2 * tile_rows)
    is_halved = not columns_outermost and rows_lead and row_count >= 4 * tile_rows
    block_rows = _even_share(row_count, limit, tile_rows, 2 if is_halved else 1)
    while True:
        block_panels = _even_share(panel_count, wanted_panels, tile_panels)
        tasks = batches * -(-row_count // block_rows) * -(-panel_count // block_panels)
        if tasks >= module.enough_tasks:
            break
        if wanted_panels > tile_panels:
            wanted_panels //= 2
        elif tasks < module.threads and block_rows > tile_rows:
            block_rows = _even_share(row_count, block_rows // 2, tile_rows)
        else:
            break
    return Tiling(tile_rows, tile_panels, block_rows, block_panels, columns_outermost)


def _tile_rows(rows: Size, most: int) -> int:
    """The last tile repeats a row where they do not divide, so a shorter one may waste less."""
    if not isinstance(rows, int):
        return most
    if rows <= most:
        return rows
    heights = range(most, (2 * most - 1) // 3, -1)
    return min(heights, key=lambda height: -(-rows // height) * (height + 0.3))


def _even_share(total: int, limit: int, unit: int, multiple: int = 1) -> int:
    """A multiple of `unit`, near `limit`, that divides `total` into nearly equal parts."""
    units = -(-total // unit)
    parts = -(-units // (max(limit // unit, 1) * multiple)) * multiple
    return -(-units // parts) * unit
