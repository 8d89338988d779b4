"""Take the branch that a constant predicate picks, of a Switch, an If or a Case."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from headrace import dtypes
from headrace.export.passes.specialize import open_bodies
from headrace.graph.control_flow import CONTROL_TRIGGER, ENTER, MERGE
from headrace.graph.model import ARGUMENT, Function, FunctionRef, Node, Port
from headrace.graph.passes.bodies import BRANCHING, origin, references, runs_whole
from headrace.graph.passes.calls import CALL
from headrace.graph.passes.editing import distinct, identity, new_node
from headrace.graph.traversal import predecessors
from headrace.optimize.scope import Scope
from headrace.optimize.sweep import MAX_CONTROLS, Sweep

_DECIDING = BRANCHING | {"Switch", "Merge"}


def remove_dead_branches(function: Function, scope: Scope) -> Function:
    if not scope.work.has(function, _DECIDING):
        return function
    return Sweep(function, scope).run(_Deadness().visit)


class _Deadness:
    """Dead nodes stay as they are until nothing needs them, so fetching one still fails."""

    def __init__(self) -> None:
        self._ports: set[Port] = set()
        self._nodes: set[str] = set()
        self._runs_for: dict[str, tuple[str, ...]] = {}
        """By dead node or decided Switch, the live nodes that run because it asks for them."""

    def _is_dead(self, port: Port) -> bool:
        return port.node in self._nodes or port in self._ports

    def visit(self, sweep: Sweep, node: Node) -> None:
        if node.op == "Merge":
            self._merge(sweep, node)
        elif node.op in MERGE or node.op in ENTER or node.op == CONTROL_TRIGGER:
            return
        elif any(map(self._is_dead, node.inputs)) or not self._nodes.isdisjoint(node.controls):
            if sweep.waits_for_all(node):
                self._nodes.add(node.name)
                self._note_sources(sweep, node)
        elif node.op == "Switch":
            self._switch(sweep, node)
        elif node.op in BRANCHING and (branch := _decided(sweep, node) or _guard(sweep, node)):
            _call_branch(sweep, node, branch)

    def _note_sources(self, sweep: Sweep, node: Node) -> None:
        live = [i for i, port in enumerate(node.inputs) if not self._is_dead(port)]
        dead = (port.node for port in node.inputs if self._is_dead(port))
        names = (*sweep.waits(node, *live), *dead)
        sources = distinct(s for name in names for s in self._runs_for.get(name, (name,)))
        if len(sources) > MAX_CONTROLS:
            trigger = Node(sweep.fresh(node, "after"), CONTROL_TRIGGER, (), sources)
            sources = (sweep.put(trigger).node,)
        self._runs_for[node.name] = sources

    def _switch(self, sweep: Sweep, node: Node) -> None:
        predicate = sweep.value(node.inputs[1])
        if predicate is None or predicate.shape:
            return
        taken = int(predicate)
        self._ports.add(Port(node.name, 1 - taken))
        self._runs_for[node.name] = sweep.waits_for_inputs(node)
        if sweep.uses[Port(node.name, taken)]:
            name, controls = sweep.fresh(node, "taken"), sweep.waits(node, 1)
            copy = identity(name, node.inputs[0], node.attrs["T"], controls)
            sweep.aliases[Port(node.name, taken)] = sweep.put(copy)

    def _merge(self, sweep: Sweep, node: Node) -> None:
        if any(port.node not in sweep.nodes for port in node.inputs):  # the head of a loop
            return
        live = [i for i, port in enumerate(node.inputs) if not self._is_dead(port)]
        if not live:
            self._nodes.add(node.name)
            self._note_sources(sweep, node)
            return
        needs_index = node.name in sweep.pinned or sweep.uses[Port(node.name, 1)] > 0
        if len(live) > 1 and (needs_index or len(live) == len(node.inputs)):
            return
        inputs = tuple(node.inputs[i] for i in live)
        if any(sweep.nodes[port.node].op in ENTER for port in inputs):
            return
        dead = (port.node for port in node.inputs if self._is_dead(port))
        names = (*node.controls, *dead)
        sources = distinct(s for name in names for s in self._runs_for.get(name, (name,)))
        implied = sweep.implied(inputs) if len(live) == 1 else set()
        controls = tuple(s for s in sources if s not in implied and not _is_idle(sweep, s))
        dtype = node.attrs["T"]
        if len(live) == 1 and not any(map(sweep.is_guarded, controls)):
            value = sweep.put(identity(sweep.fresh(node, "taken"), inputs[0], dtype, controls))
        elif len(live) < len(node.inputs):  # only a Merge outlives a dead control input
            name = sweep.fresh(node, "taken")
            value = sweep.put(new_node(name, "Merge", inputs, controls, T=dtype, N=len(live)))
        else:
            return
        index = sweep.constant(node, "index", np.array(live[0], np.int32), [value.node])
        sweep.split(node, [value, index])


def _is_idle(sweep: Sweep, name: str, budget: int = 32) -> bool:
    """Whether running the node and its ancestors can neither fail nor have an effect."""
    pending = [name]
    for each in pending:
        node = sweep.nodes[each]
        if len(pending) > budget or (node.op != ARGUMENT and sweep.shapes.can_fail(each)):
            return False
        pending += predecessors(node)
    return True


def _decided(sweep: Sweep, node: Node) -> FunctionRef | None:
    choice = sweep.value(node.inputs[0])
    if choice is None or choice.shape or choice.dtype == dtypes.STRING:
        return None
    if open_bodies(node, sweep.work) is None:
        return None
    branches = references(node)
    if "branches" in node.attrs:
        return branches[int(choice) if 0 <= choice < len(branches) else -1]
    return branches[0 if choice else 1]


def _guard(sweep: Sweep, node: Node) -> FunctionRef | None:
    """`tf.Assert` puts the op in the else branch of its own condition, which may always run."""
    if "else_branch" not in node.attrs or sweep.shapes[node.inputs[0]].shape != ():
        return None
    results = []
    for index, branch in enumerate(functions := open_bodies(node, sweep.work) or []):
        outer = dict(zip(branch.arguments, node.inputs[1:]))
        for inner in branch.nodes.values():
            if index and inner.op == "Assert" and inner.inputs:
                if outer.get(origin(branch.nodes, inner.inputs[0]).node) != node.inputs[0]:
                    return None
            elif inner.op not in (ARGUMENT, "Const", "Identity", "NoOp"):
                return None
        results.append([outer.get(origin(branch.nodes, port).node) for port in branch.results])
    is_alike = functions and results[0] == results[1] and None not in results[0]
    return references(node)[1] if is_alike else None


def _call_branch(sweep: Sweep, node: Node, branch: FunctionRef) -> None:
    types = {name: node.attrs[name] for name in ("Tin", "Tout")}
    # A call may skip what its callee ignores or its consumers do not use.
    is_whole = runs_whole(node)
    controls = sweep.waits_for_inputs(node) if is_whole else sweep.waits(node, 0)
    call = new_node(node.name, CALL, node.inputs[1:], controls, f=branch, **types)
    if is_whole and types["Tout"]:
        name = sweep.put(replace(call, name=sweep.fresh(node, "taken"))).node
        outputs = [Port(name, i) for i in range(len(types["Tout"]))]
        call = new_node(node.name, "IdentityN", outputs, T=types["Tout"])
    sweep.put(call)
