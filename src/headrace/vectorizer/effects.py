"""Finds the side effects that forbid running a function in batches or in another order."""

from __future__ import annotations

from collections.abc import Iterator

from headrace import dtypes
from headrace.graph.model import ARGUMENT, Function, Library, Node
from headrace.graph.traversal import called_functions, reachable_nodes, topological_order
from headrace.vectorizer import families
from headrace.vectorizer.emitter import definition_of
from headrace.vectorizer.values import Declined, declared_shape, is_complete

RANDOM = families.names("""
    RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal RandomShuffle Multinomial
    ParameterizedTruncatedNormal RandomGamma RandomPoisson RandomPoissonV2 NonDeterministicInts
    SampleDistortedBoundingBox SampleDistortedBoundingBoxV2 RandomCrop
""")
# TensorFlow calls these stateful, but they change nothing.
_HARMLESS = families.names("""
    ReadVariableOp ResourceGather ResourceGatherNd VariableShape VarIsInitializedOp ReadFile
    LookupTableFindV2 LookupTableSizeV2 LookupTableExportV2 Assert CheckNumerics
    If While Case StatefulPartitionedCall
""")
_HANDLES = families.names("HashTable HashTableV2 VarHandleOp Variable VariableV2")
PYTHON_CALLS = families.names("PyFunc PyFuncStateless EagerPyFunc")
_DIVISIONS = families.names("Div RealDiv FloorDiv TruncateDiv Mod FloorMod TruncateMod Pow")
_TOTAL = (
    families.UNARY
    | families.BROADCASTING
    | families.names("Const NoOp Pack Unpack Squeeze Shape Size Rank Select AddN BiasAdd MatMul")
    | families.names("Softmax LogSoftmax ReadVariableOp")
)
# Shape inference has checked these, if all but their first input are constants.
_TOTAL_GIVEN_CONSTANTS = families.REDUCTIONS | families.names(
    "Reshape ExpandDims Transpose ReverseV2 Pad StridedSlice Tile"
)


def _with_callees(node: Node, library: Library) -> Iterator[Node]:
    yield node
    for callee in called_functions(node, library):
        yield from (inner for _, inner in reachable_nodes(library.instantiate(callee), library))


def draws(node: Node, library: Library) -> bool:
    """Whether it gives each element other random numbers."""
    return any(inner.op in RANDOM for inner in _with_callees(node, library))


def is_seeded(node: Node) -> bool:
    return node.op in RANDOM and bool(node.attrs.get("seed") or node.attrs.get("seed2"))


def draws_by_seed(node: Node, library: Library) -> bool:
    """Whether its numbers follow from how many it has drawn before."""
    return any(map(is_seeded, _with_callees(node, library)))


def refuse_effects(
    function: Function, library: Library, harmless: frozenset[str] = _HARMLESS
) -> None:
    for _, node in reachable_nodes(function, library):
        if node.op in PYTHON_CALLS:
            raise Declined(f"node {node.name!r} calls Python code")
        is_known = node.op in library or node.op in RANDOM | harmless | {ARGUMENT}
        if not is_known and definition_of(node.op).stateful:
            where = f"node {node.name!r} ({node.op})"
            raise Declined(f"{where} has an effect, so the order of the elements matters")


def is_pure(function: Function, library: Library) -> bool:
    """Whether its calls may run in any order, side by side."""
    try:
        refuse_effects(function, library, _HARMLESS | _HANDLES)
    except Declined:
        return False
    return not any(node.op in RANDOM for _, node in reachable_nodes(function, library))


def cannot_fail(function: Function) -> bool:
    """Whether it ends without an error for any values of its arguments."""
    nodes = [node for node in topological_order(function) if node.op != ARGUMENT]
    return all(_is_total(node, function) for node in nodes)


def _is_total(node: Node, function: Function) -> bool:
    if node.op != "NoOp" and not is_complete(declared_shape(node)):
        return False
    others = [function.nodes[port.node] for port in node.inputs[1:]]
    are_constant = all(other.op == "Const" for other in others)
    if node.op in _DIVISIONS and dtypes.is_integer(node.attrs["T"]):
        return are_constant and bool((others[0].attrs["value"] > 0).all())
    if node.op == "ConcatV2":
        return others[-1].op == "Const"
    return node.op in _TOTAL or (node.op in _TOTAL_GIVEN_CONSTANTS and are_constant)
