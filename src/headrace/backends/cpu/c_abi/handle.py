"""System functions that open a handle, run on it, find its variables and close it."""

from __future__ import annotations

from enum import IntEnum

from headrace.backends.cpu.c_abi.interface import Library, Variable, fail
from headrace.backends.cpu.c_abi.loading import acquire_weights, release_weights
from headrace.backends.cpu.codegen.convention import MAX_THREADS, Block, Context
from headrace.backends.cpu.schedule.arena import ALIGNMENT
from headrace.backends.cpu.system.aligned import allocate_aligned, free_aligned
from headrace.backends.cpu.system.libc import calloc, free, memcpy, realloc, strcmp
from headrace.backends.cpu.system.pool import grow, parallel, reset, stop
from headrace.backends.cpu.system.pool_records import POOL_ALIGNMENT, POOL_BYTES
from headrace.backends.cpu.system.portable import count_cores, fill_at_random, process_id
from headrace.backends.cpu.system.raw import (
    Address,
    CInt,
    address_of,
    atomic_put,
    call_for_status,
    exchange,
    field,
    get,
    put,
)
from headrace.errors import StatusCode

_BLOCK_FIELDS = len(Block)


class Handle(IntEnum):
    LIBRARY = 0
    HAS_WEIGHTS = 1
    PROCESS = 2  # the one in which the workers run
    THREADS = 3  # the workers and the caller
    IS_BUSY = 4
    SEEDED_IN = 5  # the process that drew the seeds
    VARIABLES = 6
    WEIGHT_TABLE = 7
    AREAS = 8  # a `Block` record for each, and then the programs' blocks
    TURN = 9  # 0 or 1: runs take turns with two sets of areas, so that outputs can be fed back
    CONTEXT = 10


def open_handle(
    library: Address, path: Address, threads: CInt, result: Address, error: Address
) -> CInt:
    if not result:
        return fail(error, StatusCode.INVALID_ARGUMENT, "the place for the handle is NULL")
    put(result, 0, 0)
    if not path:
        return fail(error, StatusCode.INVALID_ARGUMENT, "the path of the weights is NULL")
    if threads < 0:
        return fail(error, StatusCode.INVALID_ARGUMENT, "threads is %lld, below zero", threads)
    status = call_for_status(get(library, Library.TEST_CPU), error)
    if status:
        return status
    handle = calloc(Handle.CONTEXT + get(library, Library.CONTEXT_FIELDS), 8)
    if not handle:
        return fail(error, StatusCode.RESOURCE_EXHAUSTED, "out of memory")
    put(handle, Handle.LIBRARY, library)
    status = acquire_weights(library, path, error)
    put(handle, Handle.HAS_WEIGHTS, status == StatusCode.OK)
    if status == StatusCode.OK and not (_allocate(handle) and _start_threads(handle, threads)):
        status = fail(error, StatusCode.RESOURCE_EXHAUSTED, "out of memory")
    if status:
        close_handle(handle)
    else:
        put(result, 0, handle)
    return status


def _allocate(handle: int) -> bool:
    library, context = get(handle, Handle.LIBRARY), field(handle, Handle.CONTEXT)
    weights, count = get(library, Library.WEIGHTS), get(library, Library.WEIGHT_COUNT)
    table, areas = calloc(count + 1, 8), calloc(_records(library) * _BLOCK_FIELDS, 8)
    variables = allocate_aligned(ALIGNMENT, get(library, Library.VARIABLE_BYTES))
    put(handle, Handle.WEIGHT_TABLE, table)
    put(handle, Handle.AREAS, areas)
    put(handle, Handle.VARIABLES, variables)
    if not table or not areas or not variables:
        return False
    for i in range(count):
        put(table, i, weights + get(get(library, Library.WEIGHT_OFFSETS), i))
    memcpy(variables, weights, get(library, Library.VARIABLE_BYTES))
    put(context, Context.BLOCKS, field(areas, get(library, Library.AREAS) * _BLOCK_FIELDS))
    put(context, Context.REALLOCATE, address_of(realloc))
    return True


def _records(library: int) -> int:
    return get(library, Library.AREAS) + get(library, Library.BLOCKS)


def _start_threads(handle: int, wanted: int) -> bool:
    threads = min(wanted if wanted else count_cores(), MAX_THREADS)
    put(handle, Handle.CONTEXT + Context.PARALLEL, address_of(parallel))
    if threads < 2 or not get(get(handle, Handle.LIBRARY), Library.IS_PARALLEL):
        return True
    pool = allocate_aligned(POOL_ALIGNMENT, POOL_BYTES)
    if not pool:
        return False
    reset(pool)
    grow(pool, threads)
    put(handle, Handle.CONTEXT + Context.POOL, pool)
    put(handle, Handle.PROCESS, process_id())
    put(handle, Handle.THREADS, threads)
    return True


def _has_workers(handle: int) -> bool:
    """A forked child has none of them."""
    return get(handle, Handle.PROCESS) != 0 and get(handle, Handle.PROCESS) == process_id()


def close_handle(handle: Address) -> None:
    if not handle:
        return
    library, areas = get(handle, Handle.LIBRARY), get(handle, Handle.AREAS)
    pool = get(handle, Handle.CONTEXT + Context.POOL)
    if _has_workers(handle):
        stop(pool)
    if get(handle, Handle.HAS_WEIGHTS):
        release_weights(library)
    for i in range(_records(library) if areas else 0):
        data = get(areas, i * _BLOCK_FIELDS + Block.DATA)
        if i < get(library, Library.AREAS):
            free_aligned(data)
        else:
            free(data)
    free(areas)
    free_aligned(pool)
    free(get(handle, Handle.WEIGHT_TABLE))
    free_aligned(get(handle, Handle.VARIABLES))
    free(handle)


def run_on_handle(
    dispatcher: Address, handle: Address, inputs: Address, outputs: Address, error: Address
) -> CInt:
    """`dispatcher` is a signature's generated function, which takes the other arguments."""
    if not handle:
        return fail(error, StatusCode.INVALID_ARGUMENT, "the argument 'handle' is NULL")
    if not outputs:
        return fail(error, StatusCode.INVALID_ARGUMENT, "the argument 'outputs' is NULL")
    if exchange(handle, Handle.IS_BUSY, 1):
        problem = "the handle is in use by another thread; open one for each"
        return fail(error, StatusCode.FAILED_PRECONDITION, problem)
    threads = get(handle, Handle.THREADS) if _has_workers(handle) else 1
    put(handle, Handle.CONTEXT + Context.THREADS, threads)
    if _draw_seeds(handle):
        status = call_for_status(dispatcher, handle, inputs, outputs, error)
    else:
        status = fail(error, StatusCode.FAILED_PRECONDITION, "the system gives no random seed")
    if status == StatusCode.OK:
        put(handle, Handle.TURN, get(handle, Handle.TURN) ^ 1)
    atomic_put(handle, Handle.IS_BUSY, 0)
    return status


def _variable(library: int, position: int) -> int:
    return field(get(library, Library.VARIABLES), position * Variable.FIELDS)


def _draw_seeds(handle: int) -> bool:
    """Once in each process, so that a forked child has random numbers of its own."""
    library = get(handle, Handle.LIBRARY)
    count = get(library, Library.SEED_COUNT)
    if count == 0 or get(handle, Handle.SEEDED_IN) == process_id():
        return True
    for i in range(count):
        seed = _variable(library, i)
        memory = get(handle, Handle.VARIABLES) + get(seed, Variable.OFFSET)
        if not fill_at_random(memory, get(seed, Variable.BYTES)):
            return False
    put(handle, Handle.SEEDED_IN, process_id())
    return True


def find_variable(
    handle: Address, name: Address, data: Address, size: Address, error: Address
) -> CInt:
    if not handle or not name or not data or not size:
        return fail(error, StatusCode.INVALID_ARGUMENT, "an argument is NULL")
    library = get(handle, Handle.LIBRARY)
    for i in range(get(library, Library.VARIABLE_COUNT)):
        variable = _variable(library, i)
        if get(variable, Variable.NAME) != 0 and strcmp(name, get(variable, Variable.NAME)) == 0:
            put(data, 0, get(handle, Handle.VARIABLES) + get(variable, Variable.OFFSET))
            put(size, 0, get(variable, Variable.BYTES))
            return StatusCode.OK
    return fail(error, StatusCode.NOT_FOUND, "the model writes no variable '%s'", name)
