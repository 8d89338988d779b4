"""Reads a module from MLIR bytecode of versions 0 to 6, which is StableHLO 0.9 and later."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.formats.stablehlo import opset
from headrace.formats.stablehlo.attributes import Encoded, Tables
from headrace.formats.stablehlo.cursor import Cursor, damaged, item
from headrace.formats.stablehlo.model import Module, Name, Operation, Region

MAX_NESTING = 48
"""Of regions and calls together."""
MAX_OPERATIONS = 2_000_000
"""With every call inlined."""

_LOWERED_ONCE = "call", "composite", "while", "case", "if", "sdy.manual_computation"
_COPIES = 10  # about how often a reduction or a sort repeats the ops of its function

_MAGIC = b"ML\xefR"
# The version of the bytecode that brought each of these.
_DIALECT_VERSIONS, _REGION_SECTIONS, _USE_LISTS, _OPTIONAL_LOCATIONS, _PROPERTIES = 1, 2, 3, 4, 5
_NEWEST = 6
_STRINGS, _DIALECTS, _ENTRIES, _ENTRY_SIZES, _IR, _PROPERTY_TABLE = 0, 1, 2, 3, 4, 8
_HAS_ATTRIBUTES, _HAS_RESULTS, _HAS_OPERANDS, _HAS_SUCCESSORS = 1, 2, 4, 8
_HAS_REGIONS, _HAS_USE_LISTS, _HAS_PROPERTIES = 16, 32, 64


def read_module(data: bytes) -> Module:
    if not data.startswith(_MAGIC):
        problem = "the module is not MLIR bytecode; export it with JAX 0.4.7 or later"
        raise InvalidArgumentError(problem)
    module = _Reader(Cursor(data, len(_MAGIC), len(data))).module()
    if "main" not in module:
        raise damaged("it has no function 'main'")
    _check_calls(module)
    return module


def _strings(source: Cursor) -> list[str]:
    lengths = source.counted(source.number)[::-1]
    return [str(source.view(length)[:-1], "utf-8", "replace") for length in lengths]


class _Reader:
    def __init__(self, source: Cursor) -> None:
        self._version, self._producer = source.number(), source.text()[:40]
        if self._version > _NEWEST:
            raise self._too_new(f"version {self._version} of MLIR's bytecode")
        sections: dict[int, Cursor] = {}
        while source.left:
            kind, section = source.section()
            sections[kind] = section
        if not sections.keys() >= {_STRINGS, _DIALECTS, _ENTRIES, _ENTRY_SIZES, _IR}:
            raise damaged("a section is missing")
        strings = _strings(sections[_STRINGS])
        self._read_dialects(sections[_DIALECTS], strings)
        self._tables = Tables(strings, *self._entries(sections[_ENTRY_SIZES], sections[_ENTRIES]))
        self._properties: list[Cursor] = []
        if table := sections.get(_PROPERTY_TABLE):
            self._properties = table.counted(lambda: table.part(table.number()))
        self._ir = sections[_IR]
        self._scope: list[Name | None] = []
        """The values by number. A region reserves numbers for all of its own on entry."""
        self._next = self._depth = 0

    def _too_new(self, feature: str) -> UnimplementedError:
        return UnimplementedError(
            f"the module, from {self._producer}, has {feature}, and headrace reads StableHLO up to "
            f"{opset.NEWEST}: upgrade headrace, or export with an older JAX"
        )

    def _read_dialects(self, source: Cursor, strings: list[str]) -> None:
        def name(flagged_from: int) -> tuple[str, bool]:
            has_flag = self._version >= flagged_from
            index, flag = source.flagged() if has_flag else (source.number(), False)
            return item(strings, index), flag

        def dialect() -> str:
            text, has_version = name(_DIALECT_VERSIONS)
            if has_version:
                source.section()
            return text

        self._dialects = source.counted(dialect)
        self._op_names: list[tuple[str, str]] = []
        if self._version >= _OPTIONAL_LOCATIONS:
            source.number()  # how many names follow
        while source.left:
            owner = item(self._dialects, source.number())
            self._op_names += [(owner, op) for op, _ in source.counted(lambda: name(_PROPERTIES))]

    def _entries(self, sizes: Cursor, data: Cursor) -> tuple[list[Encoded], list[Encoded]]:
        attribute_count, _ = sizes.number(), sizes.number()
        entries = []
        while sizes.left:
            dialect = item(self._dialects, sizes.number())
            for size, is_binary in sizes.counted(sizes.flagged):
                part = data.part(size)
                entries.append(Encoded(dialect, part if is_binary else None))
        return entries[:attribute_count], entries[attribute_count:]

    def module(self) -> Module:
        top = self._block(self._ir).operations
        if [(op.name, len(op.regions)) for op in top] != [("builtin.module", 1)]:
            raise damaged("it holds no module")
        functions = [op for op in top[0].regions[0].operations if op.name == "func"]
        if not functions and "stablehlo" in self._dialects:
            raise UnimplementedError("the module is not portable: it has no stable encoding")
        return {op.attributes["sym_name"]: op.regions[0] for op in functions if op.regions}

    def _region(self, source: Cursor) -> Region:
        block_count = source.number()
        if not block_count:
            return Region([], [], [])
        value_count = source.number()
        if block_count > 1 or value_count > source.left or self._depth > MAX_NESTING:
            raise damaged("a region has several blocks, is too long, or is nested too deeply")
        if len(self._scope) + value_count > MAX_OPERATIONS:
            raise _too_large()
        outer_next, self._next = self._next, len(self._scope)
        first = self._next
        self._scope += [None] * value_count
        self._depth += 1
        region = self._block(source)
        self._depth -= 1
        del self._scope[first:]
        self._next = outer_next
        return region

    def _define(self, names: list[Name]) -> None:
        if self._next + len(names) > len(self._scope):
            raise damaged("a region has more values than it declares")
        self._scope[self._next : self._next + len(names)] = names
        self._next += len(names)

    def _use(self, source: Cursor) -> Name:
        if (name := item(self._scope, source.number())) is None:
            raise damaged("a value is used before it is defined")
        return name

    def _argument(self, source: Cursor) -> Name:
        is_flagged = self._version >= _OPTIONAL_LOCATIONS
        index, has_location = source.flagged() if is_flagged else (source.number(), True)
        if has_location:
            source.number()
        return Name(self._tables.value_type(index))

    def _block(self, source: Cursor) -> Region:
        count, has_arguments = source.flagged()
        arguments = source.counted(lambda: self._argument(source)) if has_arguments else []
        self._define(arguments)
        if has_arguments and self._version >= _USE_LISTS and source.byte():
            _skip_use_lists(source, len(arguments))
        operations = source.repeat(count, lambda: self._operation(source))
        returns = bool(operations) and operations[-1].name in ("return", "sdy.return")
        results = operations.pop().operands if returns else []
        return Region(arguments, operations, results)

    def _operation(self, source: Cursor) -> Operation:
        dialect, name = item(self._op_names, source.number())
        parts, _location = source.byte(), source.number()
        is_known = dialect == "vhlo" and name in opset.ATTRIBUTES
        attributes = self._attributes(source, parts, name if is_known else None)
        types = source.counted(source.number) if parts & _HAS_RESULTS else []
        results = [Name(self._tables.value_type(index)) for index in types]
        operands = source.counted(lambda: self._use(source)) if parts & _HAS_OPERANDS else []
        if parts & _HAS_SUCCESSORS:
            raise damaged("it jumps between blocks")
        if parts & _HAS_USE_LISTS:
            _skip_use_lists(source, len(results))
        regions = self._regions(source) if parts & _HAS_REGIONS else []
        self._define(results)
        stem = name.rpartition("_v")[0]
        if dialect == "vhlo" and not is_known and f"{stem}_v1" in opset.ATTRIBUTES:
            raise self._too_new(f"the op {name}")
        name = stem if dialect == "vhlo" else f"{dialect}.{name}"
        return Operation(name, operands, results, attributes, regions)

    def _attributes(self, source: Cursor, parts: int, known_op: str | None) -> dict[str, Any]:
        """An op's own are in its dictionary in old versions, and are properties in later ones."""
        dictionary = self._tables.attribute(source) if parts & _HAS_ATTRIBUTES else {}
        if not isinstance(dictionary, dict):
            raise damaged("an op's attributes are no dictionary")
        if parts & _HAS_PROPERTIES:
            stored = copy.copy(item(self._properties, source.number()))  # ops share them
            names = opset.ATTRIBUTES[known_op] if known_op else ()
            dictionary = dictionary | {name: self._tables.attribute(stored) for name in names}
        return opset.checked(known_op, dictionary) if known_op else {}

    def _regions(self, source: Cursor) -> list[Region]:
        count, is_isolated = source.flagged()
        outer = self._scope
        if is_isolated:
            self._scope = []
            source = source.section()[1] if self._version >= _REGION_SECTIONS else source
        regions = source.repeat(count, lambda: self._region(source))
        self._scope = outer
        return regions


def _skip_use_lists(source: Cursor, value_count: int) -> None:
    for _ in range(source.number() if value_count > 1 else 1):
        if value_count > 1:
            source.number()
        source.repeat(source.flagged()[0], source.number)


def _too_large() -> UnimplementedError:
    return UnimplementedError(f"the module has over {MAX_OPERATIONS:,} ops, with its calls inlined")


def _callees(op: Operation) -> Iterator[str]:
    if op.name in ("call", "composite"):
        yield op.attributes["callee" if op.name == "call" else "decomposition"]
    if op.name == "custom_call":
        yield from op.attributes["called_computations"]


def _check_calls(module: Module) -> None:
    """Every callee exists, and inlining them all comes to an end soon."""
    measured: dict[Region, tuple[int, int]] = {}

    def measure(region: Region, depth: int) -> tuple[int, int]:
        """How many ops it runs, and how deeply they nest."""
        if depth + measured.get(region, (0, 0))[1] > MAX_NESTING:
            problem = f"the module is recursive, or nests more than {MAX_NESTING} deep"
            raise UnimplementedError(problem)
        if region not in measured:
            inner = []
            for op in region.operations:
                if missing := [name for name in _callees(op) if name not in module]:
                    raise damaged(f"it has no function {missing[0]!r}")
                called = (module[name] for name in _callees(op))
                copies = 1 if op.name in _LOWERED_ONCE else _COPIES
                found = (measure(each, depth + 1) for each in (*op.regions, *called))
                inner += [(copies * count, height) for count, height in found]
            count = len(region.operations) + sum(count for count, _ in inner)
            measured[region] = count, max((height + 1 for _, height in inner), default=0)
        return measured[region]

    if measure(module["main"], 0)[0] > MAX_OPERATIONS:
        raise _too_large()
