"""The native back end's stages, from IR to LLVM text."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.backends.cpu.codegen.admission import export_admission, export_python_admission
from headrace.backends.cpu.codegen.assembler import Module
from headrace.backends.cpu.codegen.convention import PYTHON_ADMISSION, PYTHON_ENTRY, SizeTable
from headrace.backends.cpu.codegen.entry import EntryFunction, export_python_entry
from headrace.backends.cpu.codegen.frame import Kernel
from headrace.backends.cpu.passes.appends import append_in_place
from headrace.backends.cpu.passes.attention import attend_in_blocks, put_rows_first
from headrace.backends.cpu.passes.bags import look_up_bags
from headrace.backends.cpu.passes.bands import convolve_in_bands
from headrace.backends.cpu.passes.columns import transpose_for_columns
from headrace.backends.cpu.passes.concats import multiply_parts
from headrace.backends.cpu.passes.fourier.lowering import lower_fourier
from headrace.backends.cpu.passes.matmuls import lower_matmuls
from headrace.backends.cpu.passes.merge_matmuls import merge_matmuls
from headrace.backends.cpu.passes.narrow import keep_narrow
from headrace.backends.cpu.passes.precision import reduce_precision
from headrace.backends.cpu.passes.projections import hoist_projections
from headrace.backends.cpu.passes.rankings import rank_in_blocks
from headrace.backends.cpu.passes.reductions import split_reductions
from headrace.backends.cpu.passes.reorders import reorder_by_table
from headrace.backends.cpu.passes.reroll import reroll
from headrace.backends.cpu.passes.scans import turn_scans
from headrace.backends.cpu.passes.screening import screen_matmuls
from headrace.backends.cpu.passes.slices import narrow_slices
from headrace.backends.cpu.passes.weights import split_weights
from headrace.backends.cpu.passes.winograd import use_winograd
from headrace.backends.cpu.prepare import WeightTransform
from headrace.backends.cpu.schedule.arena import Arena
from headrace.backends.cpu.schedule.batch_parallel_loops import split_batch_loops
from headrace.backends.cpu.schedule.copies import remove_copies
from headrace.backends.cpu.schedule.double_buffering import swap_loop_state
from headrace.backends.cpu.schedule.forks import lay_out_forks
from headrace.backends.cpu.schedule.heap import use_heap
from headrace.backends.cpu.schedule.loops import Buffer, Call, Step, all_steps
from headrace.backends.cpu.schedule.maps import lay_out_maps
from headrace.backends.cpu.schedule.rows import fuse_rows
from headrace.backends.cpu.schedule.siblings import merge_siblings
from headrace.backends.cpu.schedule.steps import Steps, steps_of
from headrace.backends.cpu.schedule.tile_and_fuse import tile_and_fuse
from headrace.backends.cpu.target import Target
from headrace.backends.interface import Numerics
from headrace.dtypes import DType
from headrace.ir.core import HostFunction, Program, Role
from headrace.ir.failure import Failure
from headrace.ir.verify import verify

if TYPE_CHECKING:
    from headrace.backends.cpu.routines import Translation

ENTRY = "headrace_entry"


@dataclass
class Generated:
    """A program's code, with what is needed to call it."""

    text: str
    transforms: list[WeightTransform]
    symbols: list[str]
    routines: list[Translation]
    host_functions: dict[int, HostFunction]
    table: SizeTable
    blocks: int
    checks: list[tuple[Failure, list[DType]]]
    is_parallel: bool
    polls: bool
    timed: dict[Step, Kernel | None]


def generate(
    program: Program,
    target: Target,
    numerics: Numerics,
    *,
    threads: int,
    timed: bool = False,
    set_apart: Callable[[list[Step]], list[Buffer]] | None = None,
    c_entry: str | None = None,
) -> Generated:
    """Work is split for `threads`, and runs on any number. With 1 the program needs no pool.

    `set_apart` picks temporaries that the caller will supply, after the results.

    `c_entry` names the entry of a program for a C library, which has none for Python.
    """
    plan, transforms = plan_of(program, target, numerics)
    apart = set_apart(plan.steps) if set_apart else []
    arena = Arena(plan.steps)

    module, count = Module(target, threads), len(plan.parameters) - len(transforms)
    arguments = [*plan.parameters[:count], *plan.results, *apart]
    symbols = list(program.symbols)
    callees = [step.callee for step in all_steps(plan.steps) if isinstance(step, Call)]
    routines = {x.symbol: x for x in callees if not isinstance(x, HostFunction)}
    entry = EntryFunction(
        module,
        plan.parameters[count:],
        arguments,
        [*symbols, *routines],
        arena,
        timed=timed,
        fits_blocks=set_apart is not None,
    )
    entry.emit(plan.steps, c_entry or ENTRY)
    admission = admission_of(c_entry or ENTRY)
    table = export_admission(module, admission, program, arena, len(routines))
    if not c_entry:
        export_python_admission(module, PYTHON_ADMISSION, admission)
        export_python_entry(module, PYTHON_ENTRY, ENTRY, len(arguments))
    return Generated(
        module.text(),
        transforms,
        symbols,
        list(routines.values()),
        {x.number: x for x in callees if isinstance(x, HostFunction)},
        table,
        arena.block_count,
        entry.findings.failures,
        entry.findings.is_parallel,
        entry.findings.polls,
        entry.timers.steps if entry.timers else {},
    )


def admission_of(entry: str) -> str:
    return f"{entry}.admit"


def plan_of(
    program: Program, target: Target, numerics: Numerics
) -> tuple[Steps, list[WeightTransform]]:
    """The steps, and how to make the weights that are their last parameters."""
    program = _optimized(program, target, numerics)
    weights = (x for x, role in zip(program.body.parameters, program.roles) if role is Role.WEIGHT)
    positions = {value: position for position, value in enumerate(weights)}
    program, sources = split_weights(program)
    verify(program)

    plan = steps_of(program, target)
    remove_copies(plan.steps)
    has_computed_sizes = any(instruction.binds for instruction in program.body.walk())
    merge_siblings(plan.steps, target, has_computed_sizes=has_computed_sizes)
    remove_copies(plan.steps)  # a merged nest reads all its old state before it writes any
    fuse_rows(plan.steps, target)
    split_batch_loops(plan.steps)
    tile_and_fuse(plan.steps)
    swap_loop_state(plan.steps)
    lay_out_maps(plan.steps)
    lay_out_forks(plan.steps)
    if has_computed_sizes:
        use_heap(plan.steps)
    return plan, [WeightTransform(source, positions) for source in sources]


def _optimized(program: Program, target: Target, numerics: Numerics) -> Program:
    program = reroll(program)
    ops = {instruction.op for instruction in program.body.walk()}
    if ops >= {"while", "concat"}:
        program = append_in_place(program)
    if "slice" in ops:
        program = transpose_for_columns(program)
    if "fourier" in ops:
        program, ops = lower_fourier(program), ops | {"dot"}
    if ops & {"slice", "dynamic_slice"}:
        program = narrow_slices(program)
    if ops >= {"while", "gather"}:
        program = reorder_by_table(program)
    if "dot" in ops and ops & {"scatter", "eq"}:
        program = look_up_bags(program)
    if ops >= {"concat", "dot"}:
        program = multiply_parts(program)
    if ops >= {"while", "dot"}:
        program = hoist_projections(program)
    if ops >= {"transpose", "dot"}:
        program = put_rows_first(program)
    if "dot" in ops:
        program = attend_in_blocks(program)
    if ops >= {"argsort", "dot"}:
        program = rank_in_blocks(program)
    if ops & {"conv", "dot"} and numerics.precision != "float32":
        program = reduce_precision(program, numerics.precision, target)
    if ops >= {"dot", "reduce"}:
        program = screen_matmuls(program)
    if "conv" in ops and not numerics.exact:
        program = use_winograd(program)
    if "conv" in ops:
        program = convolve_in_bands(program)
    if ops & {"conv", "dot", "gather"}:
        program = keep_narrow(program, target)
    if "dot" in ops:
        program = merge_matmuls(program)
    if ops & {"conv", "dot"}:
        program = lower_matmuls(program, target)
    if "cumulative" in ops:
        program = turn_scans(program)
    return split_reductions(program)
