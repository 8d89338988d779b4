"""The loop IR: expressions over buffers, nests of loops that store them, and steps in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from headrace.dtypes import UINT8, DType
from headrace.ir import sizes
from headrace.ir.core import HostFunction
from headrace.ir.failure import Failure
from headrace.ir.sizes import Shape, Size, Sym

if TYPE_CHECKING:
    from headrace.backends.cpu.routines import Translation

_MOST_THREADS_IN_FORK = 8


@dataclass(eq=False)
class Buffer:
    dtype: DType
    size: Size
    home: list[Step] | None = field(default=None, repr=False)
    """The steps during which a temporary lives. None for a parameter or a result."""
    is_state: bool = False
    merged_into: Buffer | None = None
    is_on_heap: bool = False
    """Its size is computed at run time, so it has a block of its own and no place in the arena."""

    @property
    def root(self) -> Buffer:
        """The buffer whose memory this one shares."""
        buffer = self
        while buffer.merged_into:
            buffer = buffer.merged_into
        return buffer

    @property
    def bytes(self) -> Size:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Loop:
    name: str
    extent: Size
    is_ordered: bool = False
    """An iteration may read what an earlier one stored."""

    @property
    def index(self) -> Sym:
        return sizes.index_symbol(self.name, self.extent)

    @property
    def likely_extent(self) -> int:
        """A size that varies is seldom as small as it may have been in one call."""
        return max(self.extent.hint, 16) if isinstance(self.extent, Sym) else self.extent


def iterations(loops: Iterable[Loop]) -> Size:
    return sizes.product(loop.extent for loop in loops)


@dataclass(eq=False)
class Expr:
    """One element. `op` is an elementwise primitive, or one of these:

    - `constant`: the number `attr`.
    - `index`: the integer `offset`.
    - `load`: element `offset` of `buffer`.
    - `fma`: the product of the first two operands, plus the third.
    - `reduce`: the operand, combined over `loops` by the kind `attr`.

    An offset may hold indices that come from data: symbols named by `lookups`, whose values are the
    operands.
    """

    op: str
    dtype: DType
    operands: tuple[Expr, ...] = ()
    attr: Any = None
    buffer: Buffer | None = None
    offset: Size = 0
    lookups: tuple[str, ...] = ()
    loops: tuple[Loop, ...] = ()
    names: frozenset[str] = field(init=False)
    """The loop indices and symbolic sizes that it depends on."""

    def __post_init__(self) -> None:
        bound = (*self.lookups, *(loop.name for loop in self.loops))
        inner = (operand.names for operand in self.operands)
        self.names = sizes.names(self.offset).union(*inner).difference(bound)

    @property
    def memory(self) -> Buffer:
        assert self.buffer
        return self.buffer.root

    def stride(self, name: str) -> Size | None:
        """How far the offset moves with one step of a loop. None unless it moves evenly."""
        if any(name in lookup.names for lookup in self.operands):
            return None
        return stride_of(self.offset, name)


def stride_of(offset: Size, name: str) -> Size | None:
    if name not in sizes.names(offset):
        return 0
    terms = {}
    for monomial, factor in sizes.terms_of(offset).items():
        moving = [atom for atom in monomial if name in atom.names]
        if len(moving) > 1 or (moving and moving[0].function):
            return None
        if moving:
            terms[tuple(atom for atom in monomial if atom is not moving[0])] = factor
    return sizes.from_terms(terms)


def walk(roots: Iterable[Expr], *, into_reductions: bool = True) -> Iterator[Expr]:
    seen: set[Expr] = set()
    pending = list(roots)[::-1]
    while pending:
        if (expr := pending.pop()) not in seen:
            seen.add(expr)
            yield expr
            if into_reductions or expr.op != "reduce":
                pending += expr.operands


def transform(roots: Iterable[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """Apply `change` to each expression, operands first."""
    done: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            operands = tuple(map(visit, expr.operands))
            done[expr] = change(
                expr if operands == expr.operands else replace(expr, operands=operands)
            )
        return done[expr]

    return [visit(root) for root in roots]


def substituted(roots: Iterable[Expr], values: Mapping[str, Size]) -> list[Expr]:
    def change(expr: Expr) -> Expr:
        offset = sizes.substitute(expr.offset, values)
        return expr if offset is expr.offset else replace(expr, offset=offset)

    return transform(roots, change)


@dataclass
class Matmul:
    """A matrix multiplication, whose elements a nest's value takes from the buffer `tile`.

    The nest's loops are `batch` of them, then the rows, then the one column loop.
    """

    left: Expr
    right: Expr
    """Its offset runs over `panel` and `lane` in place of the column."""
    contracted: list[Loop]
    """A step takes as many terms as the multiply-add for the operands' types does."""
    batch: int
    panel: Loop
    lane: Loop
    tile: Buffer


@dataclass(eq=False)
class Nest:
    """`for loops: targets = values`. A target is written as a load. All loads come first."""

    loops: list[Loop]
    targets: list[Expr]
    values: list[Expr]
    nodes: tuple[str, ...]
    """The graph nodes that it does the work of."""
    matmul: Matmul | None = None
    part_of: Buffer | None = None
    """Nests that are parts of one buffer write different elements of it."""

    @property
    def roots(self) -> list[Expr]:
        return [*self.targets, *self.values]

    @property
    def is_ordered(self) -> bool:
        return any(loop.is_ordered for loop in self.loops)

    def rewritten(self, loops: list[Loop], roots: list[Expr]) -> Nest:
        count = len(self.targets)
        return replace(self, loops=loops, targets=roots[:count], values=roots[count:])

    def expressions(self) -> Iterator[Expr]:
        operands = (self.matmul.left, self.matmul.right) if self.matmul else ()
        return walk([*self.values, *(x for t in self.targets for x in t.operands), *operands])

    def loads(self) -> list[Expr]:
        tile = self.matmul.tile if self.matmul else None
        return [x for x in self.expressions() if x.buffer and x.buffer is not tile]


@dataclass(eq=False)
class Rows:
    """Nests that run one after the other for each row, so that the row stays in cache."""

    loops: list[Loop]
    nests: list[Nest]
    private: list[Buffer]
    """Temporaries that hold one row, on each thread's stack."""


@dataclass(eq=False)
class Slabs:
    """Kernels that run one after the other on each slab of an axis, while that slab is in cache."""

    loop: Loop
    steps: list[Step]
    scratch: Buffer
    """Each thread has `stride` bytes of it, for the temporaries that hold one slab."""
    stride: Size
    private: dict[Buffer, Size | None]
    """Where in those bytes each one lies, or None for one on the stack."""
    is_map: bool = False
    """It stands for a loop of the program, so it can be cancelled."""


@dataclass(eq=False)
class Map:
    """A loop whose iterations may run in any order. It becomes `Slabs` once its steps are final."""

    loop: Loop
    steps: list[Step]


@dataclass(eq=False)
class Strand:
    steps: list[Step]
    given: dict[str, Size] = field(default_factory=dict)
    """The sizes that it takes as parameters, by the names that they have in it."""


@dataclass(eq=False)
class Fork:
    """Strands that may run in any order, or twice. Each thread has blocks for their temporaries."""

    strands: list[Strand]
    cycles: Size
    blocks: int = 0
    """How many each thread has."""
    first_block: Buffer = field(default_factory=lambda: Buffer(UINT8, 0))
    """It stands for all the threads' blocks, which follow each other."""

    @property
    def threads(self) -> int:
        return min(len(self.strands), _MOST_THREADS_IN_FORK)


@dataclass(eq=False)
class Copy:
    source: Buffer
    target: Buffer


@dataclass(eq=False)
class Swap:
    """Two buffers change addresses, until the loop whose body holds this step is left."""

    first: Buffer
    second: Buffer


@dataclass(eq=False)
class Sort:
    keys: Buffer
    target: Buffer
    rows: Size
    length: Size
    count: Size
    scratch: Buffer | None
    """Two orders for each row, if it is to be sorted by radix."""


@dataclass(eq=False)
class Nonzero:
    mask: Buffer
    target: Buffer
    length: Size


@dataclass(eq=False)
class Bind:
    """Gives run-time sizes their values, all at once. One from a scalar is kept to its bounds."""

    symbols: tuple[Sym, ...]
    values: tuple[Size | Buffer, ...]


@dataclass(eq=False)
class Call:
    """Runs a routine or a host function, which finds the memory for its own vectors."""

    callee: Translation | HostFunction
    operands: list[tuple[Buffer, Shape]]
    vectors: list[Buffer]
    """Its outputs, and then its scratch."""
    lengths: tuple[Sym, ...]
    failures: list[tuple[Failure, list[DType]]]
    node: str


@dataclass(eq=False)
class Reserve:
    """Makes a heap buffer's block hold so many bytes. Its content stays."""

    buffer: Buffer
    bytes: Size


@dataclass(eq=False)
class Move:
    """A copy between heap buffers whose source is not needed again. They exchange their blocks."""

    source: Buffer
    target: Buffer


@dataclass(eq=False)
class Publish:
    """Tells the caller of a result with run-time sizes: `record` gets its address and its shape."""

    source: Buffer
    shape: Shape
    record: Buffer


@dataclass(eq=False)
class Check:
    condition: Buffer
    details: list[Buffer]
    failure: Failure


@dataclass(eq=False)
class While:
    condition: Buffer
    test: list[Step]
    body: list[Step]
    exit: list[Step] = field(default_factory=list)
    """Runs after the last test, while the body's swaps still hold."""


@dataclass(eq=False)
class Case:
    index: Buffer
    branches: list[list[Step]]


Step: TypeAlias = (
    Nest | Rows | Slabs | Map | Fork | Copy | Swap | Sort | Nonzero
    | Bind | Call | Reserve | Move | Publish | Check | While | Case
)  # fmt: skip


def blocks_of(step: Step) -> list[list[Step]]:
    if isinstance(step, While):
        return [step.test, step.body, step.exit]
    if isinstance(step, Map):
        return [step.steps]
    if isinstance(step, Fork):
        return [strand.steps for strand in step.strands]
    return step.branches if isinstance(step, Case) else []


def all_steps(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in blocks_of(step):
            yield from all_steps(block)


def accesses(step: Step) -> tuple[list[Buffer], list[Buffer]]:
    """The memory that a step reads, and the memory that it writes."""
    inner: list[Step] = [nested for block in blocks_of(step) for nested in block]
    reads: list[Any] = []
    writes: list[Any] = []
    match step:
        case Nest():
            reads, writes = ([x.buffer for x in side] for side in (step.loads(), step.targets))
        case Rows():
            inner += step.nests
        case Slabs():
            inner, writes = step.steps, [step.scratch]
        case Copy():
            reads, writes = [step.source], [step.target]
        case Swap():
            reads, writes = [step.first, step.second], [step.first, step.second]
        case Sort():
            reads, writes = [step.keys], [step.target, *filter(None, [step.scratch])]
        case Nonzero():
            reads, writes = [step.mask], [step.target]
        case Bind():
            reads = [x for x in step.values if isinstance(x, Buffer)]
        case Call():
            reads, writes = [buffer for buffer, _ in step.operands], step.vectors
        case Reserve():
            writes = [step.buffer]
        case Move():
            reads, writes = [step.source], [step.source, step.target]
        case Publish():
            reads, writes = [step.source], [step.record]
        case Check():
            reads = [step.condition, *step.details]
        case While():
            reads = [step.condition]
        case Case():
            reads = [step.index]
    for nested in inner:
        more_reads, more_writes = accesses(nested)
        reads += more_reads
        writes += more_writes
    private = step.private if isinstance(step, Rows | Slabs) else ()
    return tuple(  # type: ignore[return-value]
        [buffer for buffer in dict.fromkeys(x.root for x in side) if buffer not in private]
        for side in (reads, writes)
    )


def buffers_of(step: Step) -> list[Buffer]:
    reads, writes = accesses(step)
    return list(dict.fromkeys(reads + writes))
