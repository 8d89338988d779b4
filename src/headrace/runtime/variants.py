"""The programs of one stage, and the choice among them for each call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from headrace.backends.interface import Launch
from headrace.dtypes import STRING
from headrace.errors import InvalidArgumentError
from headrace.graph.model import Port
from headrace.ir.core import SMALL, Role
from headrace.lower.expectations import History, Miss, identity_of
from headrace.ops.resources import Variable
from headrace.runtime.log import Compilation
from headrace.runtime.records import StageRecord, VariantRecord
from headrace.runtime.variant import Variant

if TYPE_CHECKING:
    from headrace.runtime.plan import Plan, Stage

MAX_PROGRAMS = 16
"""For one stage. The program that was least lately chosen goes first."""

MAX_BLAME = 3
"""How many compiles one node or variable may cause, before it is moved to the host."""

_MAX_REMEMBERED_CALLS = 2048
_MAX_EXACT_IN_CACHE = 3  # a tool that meets one new size in each process must not compile for ever


class Variants:
    def __init__(self, plan: Plan, stage: StageRecord) -> None:
        self._plan, self._stage, self._ports = plan, stage, stage.ports
        self._is_all = plan.is_whole_call and not stage.host_nodes
        self._unused = sorted(stage.variants, key=lambda record: len(record.open))
        """From the cache. Those with exact sizes come first, as their code is the quickest."""
        self._variants: list[Variant] = []
        self.added = 0
        self._chosen: dict[Hashable, tuple[Variant, Launch]] = {}
        self._by_type: list[Port] = []
        """The inputs that some program looks at. The rest only pass by."""
        self._by_element: list[Port] = []
        self._state = plan.session.state
        self._history = History(
            plan.record.open_sizes,
            has_host=True,
            computes_sizes=plan.session.settings.backend != "xla",
        )
        self._blame: Counter[str | Variable] = Counter()
        self._barred: dict[str, str] = {}

    def run(self, values: dict[Port, Any]) -> Stage | None:
        while True:
            variant, launch = self._chosen.get(self._key(values)) or self.choose(values)
            results = variant.run(launch, variant.take_inputs(values), self._state.cancellation)
            if results is not None:
                break
            self._chosen.clear()  # a variable has changed its shape
        values.update(zip(variant.computed, results))
        if variant.known:
            values.update(variant.known)
        for port, source in variant.forwarded.items():
            values[port] = values[source]
        return variant.next

    def chosen_for(self, values: dict[Port, Any]) -> tuple[Variant, Launch] | None:
        """The choice made earlier, if dtypes and shapes alone decided it."""
        return None if self._by_element else self._chosen.get(self._key(values))

    def _key(self, values: dict[Port, Any]) -> Hashable:
        """Calls with equal keys get the same program and the same sizes."""
        key: list[Hashable] = []
        for port in self._by_type:
            x = values.get(port)
            if type(x) is ndarray and (dtype := x.dtype) is not STRING:
                key += dtype, x.shape
            else:
                key.append(identity_of(x))
        for port in self._by_element:
            x = values[port]
            key.append(x.tobytes() if isinstance(x, ndarray) and x.size <= SMALL else None)
        return tuple(key)

    def choose(self, values: dict[Port, Any]) -> tuple[Variant, Launch]:
        session = self._plan.session
        # The store's lock comes first everywhere, and keeps variables still while they are lowered.
        with session.store.lock, session.compile_lock:
            if missing := [port for port in self._ports if port not in values]:
                raise InvalidArgumentError(f"tensor {missing[0]} does not exist")
            misses = []
            for variant in self._variants:
                symbols = variant.match(values)
                if not isinstance(symbols, Miss):
                    self._variants.remove(variant)
                    break
                misses.append(symbols)
            else:
                variant = self._add({port: values[port] for port in self._ports}, misses)
                symbols = variant.match(values)
                assert not isinstance(symbols, Miss), symbols
            self._variants.insert(0, variant)
            if len(self._chosen) >= _MAX_REMEMBERED_CALLS:
                self._chosen.clear()
            choice = self._chosen[self._key(values)] = variant, variant.specialize(symbols)
            return choice

    def _add(self, values: dict[Port, Any], misses: list[Miss]) -> Variant:
        # A guard is the nearest miss: the inputs passed every other test of that program.
        miss = next((miss for miss in misses if miss.node), misses[0] if misses else None)
        if miss and miss.node:
            self._blame[miss.node] += 1
            if self._blame[miss.node] >= MAX_BLAME:
                self._barred[miss.node] = "a value that it needs as a constant keeps changing"
        if misses and (variable := misses[0].variable):
            self._blame[variable] += 1
            if self._blame[variable] >= MAX_BLAME:
                self._history.reshaped.add(variable)
        self._history.observe(values, self._by_element)
        self._history.open |= self._plan.open_now
        self._history.is_generic = self._plan.is_generic
        if self._plan.open_now and not self._is_all:
            self._history.open_leading_axes(values)
        record = self._from_cache(values) or self._lower(values, miss)
        expects = record.expects
        self._chosen.clear()  # before keys change their form
        self._by_type = list(dict.fromkeys([*self._by_type, *expects.tensors, *expects.objects]))
        self._by_element = list(dict.fromkeys([*self._by_element, *expects.elements]))
        self._history.observe(values, self._by_element)
        variant = Variant(self._plan, record, compile_now=self._is_all and not record.following)
        del self._variants[MAX_PROGRAMS - 1 :]
        self.added += 1
        return variant

    def _from_cache(self, values: dict[Port, Any]) -> VariantRecord | None:
        """One that is at least as general as what lowering would give now."""
        for record in self._unused:
            if self._history.open <= record.open and _serves(record, values):
                self._unused.remove(record)
                return record
        if len(self._unused) >= _MAX_EXACT_IN_CACHE:
            for record in self._unused:
                self._history.open_where_unlike(record.expects, values)
        return None

    def _lower(self, values: dict[Port, Any], miss: Miss | None) -> VariantRecord:
        from headrace.lower.region import lower_region

        plan, session = self._plan, self._plan.session
        if session.settings.on_progress:
            session.settings.on_progress(f"compiling {len(self._stage.later)} nodes of {plan.name}")
        schedule, weights = plan.schedule, plan.weights
        steps = [schedule.by_name[name] for name in self._stage.later]
        afterwards = plan.stager.afterwards[section := self._stage.section]
        region = lower_region(
            schedule, weights, steps, values, self._history, self._barred, afterwards
        )
        record = VariantRecord(
            region.program,
            list(zip(region.sources, region.program.roles)),
            region.expects,
            region.computed,
            region.known,
            region.forwarded,
            plan.stager.add(plan.record, section, region.remaining, region.refused),
            frozenset(self._history.open),
        )
        self._stage.variants = [record, *self._stage.variants[: MAX_PROGRAMS - 1]]
        plan.keep()
        log = session.state.log
        log.compiled.update(((plan.name, step.node.name), step.node) for step in region.lowered)
        if region.program.body.instructions:
            log.count += 1
            reason = miss.reason if miss else "first call"
            symbols = tuple(map(str, region.expects.places.values()))
            log.compilations.append(Compilation(plan.name, len(region.lowered), reason, symbols))
            if session.settings.keep_programs:
                log.programs.append(region.program)
        return record


def _serves(record: VariantRecord, values: dict[Port, Any]) -> bool:
    packed = (x for x, role in record.sources if role is Role.WEIGHT and isinstance(x, Variable))
    return not (
        record.expects.changed_variable()
        or any(variable.is_written_often for variable in packed)
        or isinstance(record.expects.match(values), Miss)
    )
