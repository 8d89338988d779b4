"""Replace conditionals by If nodes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from headrace import dtypes
from headrace.dtypes import DType
from headrace.graph.control_flow import CONTROL_TRIGGER, SWITCH
from headrace.graph.model import ARGUMENT, Function, Node, Port
from headrace.graph.passes.control_flow.common import (
    Constants,
    constant,
    dependency,
    forwarding,
    scalar_check,
    without_idle_controls,
)
from headrace.graph.passes.control_flow.conditionals import (
    COPYABLE,
    Conditional,
    End,
    find_conditionals,
)
from headrace.graph.passes.control_flow.decided import bypass_decided
from headrace.graph.passes.control_flow.scopes import ALWAYS, Scope, Scopes
from headrace.graph.passes.editing import UniqueNames, distinct, identity, port_dtype, rewired
from headrace.graph.traversal import topological_order


def convert_conds(function: Function) -> Function:
    """Convert the outermost conditionals of an acyclic function.

    The branch attrs of the new nodes hold bare Functions, which may have conditionals in turn.
    """
    function = bypass_decided(function)
    order = topological_order(function)
    context = _Context(function, order)
    for conditional in find_conditionals(function, order, context.scopes):
        _convert(conditional, context)
    return without_idle_controls(_without_needless_control_flow(context.finished()))


def _without_needless_control_flow(function: Function) -> Function:
    """Make ordinary nodes of triggers that see nothing dead, and of Switches that nobody reads."""
    order = topological_order(function)
    scopes = Scopes(order)
    read = {port.node for port in function.results}
    read.update(port.node for node in order for port in node.inputs)
    nodes = dict(function.nodes)
    for node in order:
        if node.op == CONTROL_TRIGGER and scopes.of_inputs(node) is ALWAYS:
            nodes[node.name] = replace(node, op="NoOp")
        elif node.op in SWITCH and node.name not in read:
            attrs = {"T": [node.attrs["T"], dtypes.BOOL]}
            nodes[node.name] = replace(node, op="IdentityN", attrs=attrs)
    return replace(function, nodes=nodes)


class _Context:
    """The function around the conditionals, and the edits to it."""

    def __init__(self, function: Function, order: list[Node]) -> None:
        self.function = function
        self.nodes = function.nodes
        self.scopes = Scopes(order)
        self.names = UniqueNames(function.nodes)
        self.constants = Constants(function.nodes)
        self.used_ports = {*function.results, *(port for node in order for port in node.inputs)}
        self.new_nodes: list[Node] = []
        self.new_ports: dict[Port, Port] = {}
        self.new_controls: dict[str, str] = {}

    def dependency(self, port: Port) -> str:
        return dependency(port, self.nodes, self.names, self.new_nodes)

    def finished(self) -> Function:
        def ports(old: tuple[Port, ...]) -> tuple[Port, ...]:
            return tuple(self.new_ports.get(port, port) for port in old)

        def controls(old: tuple[str, ...]) -> tuple[str, ...]:
            return distinct(self.new_controls.get(name, name) for name in old)

        nodes = {
            node.name: rewired(node, ports(node.inputs), controls(node.controls))
            for node in (*self.nodes.values(), *self.new_nodes)
        }
        results, targets = ports(self.function.results), controls(self.function.control_results)
        return replace(self.function, nodes=nodes, results=results, control_results=targets)


def _convert(conditional: Conditional, context: _Context) -> None:
    owners: dict[str, _Branch] = {}
    stages = []
    for ends in conditional.stages:
        stages.append(_Stage(conditional, context, owners, ends))
    # Last to first, as finishing a stage may ask an earlier one for another value.
    for stage in reversed(stages):
        stage.finish(fallback_predicate=stages[0].predicate)


class _Stage:
    """One If in the making."""

    def __init__(
        self,
        conditional: Conditional,
        context: _Context,
        owners: dict[str, _Branch],
        ends: list[End],
    ) -> None:
        self.conditional = conditional
        self.context = context
        self.owners = owners
        """The branch that runs each node: the one in the first stage that needs it."""
        scope = ends[0].name.rpartition("/")[0]
        self.name = context.names.claim(f"{scope}/If" if scope else "If")
        self.predicate: Port | None = None
        self.controls: list[str] = []
        self.captures: dict[Port, tuple[str, DType]] = {}
        self.branches = (_Branch(self), _Branch(self))
        self._switches: set[str] = set()
        self._output_dtypes: list[DType] = []
        for end in ends:
            if end.is_merge:
                self._replace_merge(context.nodes[end.name])
            else:
                branch = self._branch_of(context.scopes.of_node(end.name))
                branch.control_results += branch.bring_control(end.name)
                context.new_controls[end.name] = self.name
        for branch in self.branches:
            branch.copy_pending()

    def _branch_of(self, scope: Scope) -> _Branch:
        return self.branches[scope.path[self.conditional.depth].side]

    def _replace_merge(self, merge: Node) -> None:
        context = self.context
        sources = {self._branch_of(context.scopes.of_port(port)): port for port in merge.inputs}
        values = {branch: branch.bring(port) for branch, port in sources.items()}
        value = self.add_output(values, merge.attrs["T"])
        context.new_nodes.append(forwarding(merge, merge.name, value, merge.controls))
        if Port(merge.name, 1) in context.used_ports:
            indices = {
                branch: branch.add(constant(self.fresh("index"), index, dtypes.INT32))
                for index, branch in enumerate(sources)
            }
            output = self.add_output(indices, dtypes.INT32)
            node = identity(self.fresh("index"), output, dtypes.INT32, merge.controls)
            context.new_nodes.append(node)
            context.new_ports[Port(merge.name, 1)] = Port(node.name)

    def add_output(self, values: dict[_Branch, Port], dtype: DType) -> Port:
        for branch, port in values.items():
            branch.results.append(port)
        self._output_dtypes.append(dtype)
        return Port(self.name, len(self._output_dtypes) - 1)

    def capture(self, port: Port, dtype: DType) -> Port:
        if port not in self.captures:
            self.captures[port] = self.context.names.claim(f"{port.node}/captured"), dtype
        return Port(self.captures[port][0])

    def absorb(self, switch: Node) -> None:
        """Wait for what the Switch waits for."""
        if switch.name not in self._switches:
            self._switches.add(switch.name)
            self.controls += switch.controls
            self.predicate = self.predicate or switch.inputs[1]
            if switch.inputs[1] != self.predicate:
                self.controls.append(self.context.dependency(switch.inputs[1]))

    def fresh(self, label: str) -> str:
        return self.context.names.claim(f"{self.name}/{label}")

    def finish(self, fallback_predicate: Port | None) -> None:
        for branch in self.branches:
            branch.copy_pending()
        predicate = self.predicate or fallback_predicate
        assert predicate is not None, "the first stage starts at a Switch"
        bodies = [branch.function(label) for branch, label in zip(self.branches, ("else", "then"))]
        read = {port.node for body in bodies for port in body.results}
        read.update(p.node for body in bodies for node in body.nodes.values() for p in node.inputs)
        for port, (name, _) in list(self.captures.items()):
            if name not in read:
                del self.captures[port]
                for body in bodies:
                    del body.nodes[name]
                if port != predicate:
                    self.controls.append(self.context.dependency(port))
        for body in bodies:
            body.arguments = tuple(name for name, _ in self.captures.values())

        check = scalar_check(self.fresh("predicate"), predicate, distinct(self.controls))
        attrs = {
            "then_branch": bodies[1],
            "else_branch": bodies[0],
            "Tcond": dtypes.BOOL,
            "Tin": [dtype for _, dtype in self.captures.values()],
            "Tout": self._output_dtypes,
            "output_shapes": [],
        }
        inputs = (Port(check.name), *self.captures)
        self.context.new_nodes += [check, Node(self.name, "If", inputs, (), attrs)]


@dataclass(eq=False)
class _Branch:
    """One side of an If. It copies in, backwards, what its results need."""

    stage: _Stage
    nodes: dict[str, Node] = field(default_factory=dict)
    results: list[Port] = field(default_factory=list)
    control_results: list[str] = field(default_factory=list)
    _pending: list[Node] = field(default_factory=list)
    _outer_values: dict[Port, Port] = field(default_factory=dict)
    _exports: dict[Port, Port] = field(default_factory=dict)
    _pivots: dict[Scope, tuple[str, ...]] = field(default_factory=dict)

    def add(self, node: Node) -> Port:
        self.nodes[node.name] = node
        return Port(node.name)

    def bring(self, port: Port) -> Port:
        """The tensor in this branch that has the value of `port`."""
        conditional = self.stage.conditional
        if port.node in conditional.switches:
            switch = conditional.switches[port.node]
            self.stage.absorb(switch)
            return self._capture(switch.inputs[0], switch.attrs["T"])
        if port.node not in conditional.members:
            return self._capture(port, port_dtype(self.stage.context.nodes, port))
        owner = self._claim(conditional.members[port.node])
        if owner is self:
            return port
        if port not in self._outer_values:
            self._outer_values[port] = self._import(port, owner)
        return self._outer_values[port]

    def bring_control(self, name: str) -> tuple[str, ...]:
        members = self.stage.conditional.members
        if name not in members:
            self.stage.controls.append(name)
            return ()
        owner = self._claim(members[name])
        if owner is self:
            return (name,)
        self.stage.controls.append(owner.stage.name)
        return self._pivot(self.stage.context.scopes.of_node(name))

    def copy_pending(self) -> None:
        while self._pending:
            node = self._pending.pop()
            controls = [name for outer in node.controls for name in self.bring_control(outer)]
            self.add(rewired(node, [self.bring(port) for port in node.inputs], controls))

    def function(self, label: str) -> Function:
        arguments = tuple(name for name, _ in self.stage.captures.values())
        nodes = self.nodes | {name: Node(name, ARGUMENT) for name in arguments}
        name = f"{self.stage.name}/{label}"
        return without_idle_controls(
            Function(name, nodes, arguments, tuple(self.results), tuple(self.control_results))
        )

    def _claim(self, node: Node) -> _Branch:
        owner = self if node.op in COPYABLE else self.stage.owners.setdefault(node.name, self)
        if owner is self and node.name not in self.nodes:
            self.add(node)
            self._pending.append(node)
        return owner

    def _capture(self, port: Port, dtype: DType) -> Port:
        context = self.stage.context
        source = context.constants.behind(port)
        if source is None:
            return self.stage.capture(port, dtype)
        if port not in self._outer_values:
            self.stage.controls.append(context.dependency(port))
            self._outer_values[port] = self.add(replace(source, controls=()))
        return self._outer_values[port]

    # A value goes from one stage to a later one in an optional, as in TensorFlow's own gradients
    # of If. Computing it again would repeat random draws and other effects.

    def _import(self, port: Port, owner: _Branch) -> Port:
        context = self.stage.context
        optional = self.stage.capture(owner._export(port), dtypes.VARIANT)
        optional = self._descend(optional, dtypes.VARIANT, context.scopes.of_port(port))
        attrs = {"output_types": [port_dtype(context.nodes, port)], "output_shapes": [None]}
        return self.add(Node(self.stage.fresh("value"), "OptionalGetValue", (optional,), (), attrs))

    def _export(self, port: Port) -> Port:
        if port not in self._exports:
            stage, scopes = self.stage, self.stage.context.scopes
            attrs = {"Toutput_types": [port_dtype(stage.context.nodes, port)]}
            optional = self.add(Node(stage.fresh("some"), "OptionalFromValue", (port,), (), attrs))
            for parent, predicate, side in reversed(self._steps_to(scopes.of_port(port))):
                none = self._none(self._pivot(scopes.child(parent, predicate, 1 - side)))
                merge_attrs = {"T": dtypes.VARIANT, "N": 2}
                merge = Node(stage.fresh("optional"), "Merge", (optional, none), (), merge_attrs)
                optional = self.add(merge)
            values = {each: optional if each is self else each._none(()) for each in stage.branches}
            self._exports[port] = stage.add_output(values, dtypes.VARIANT)
        return self._exports[port]

    def _none(self, controls: tuple[str, ...]) -> Port:
        return self.add(Node(self.stage.fresh("none"), "OptionalNone", (), controls))

    def _steps_to(self, scope: Scope) -> list[tuple[Scope, Port, int]]:
        """The inner conditionals between the top of this branch and `scope`."""
        inner = scope.path[self.stage.conditional.depth + 1 :]
        return [(s.parent, s.predicate, s.side) for s in inner if s.parent and s.predicate]

    def _descend(self, port: Port, dtype: DType, scope: Scope) -> Port:
        for _, predicate, side in self._steps_to(scope):
            inputs = port, self.bring(predicate)
            switch = self.add(Node(self.stage.fresh("Switch"), "Switch", inputs, (), {"T": dtype}))
            port = Port(switch.node, side)
        return port

    def _pivot(self, scope: Scope) -> tuple[str, ...]:
        """The control inputs that put a node in `scope`."""
        if scope not in self._pivots:
            anything = self.add(constant(self.stage.fresh("token"), True, dtypes.BOOL))
            port = self._descend(anything, dtypes.BOOL, scope)
            pivot = self.add(identity(self.stage.fresh("pivot"), port, dtypes.BOOL))
            self._pivots[scope] = (pivot.node,)
        return self._pivots[scope]
