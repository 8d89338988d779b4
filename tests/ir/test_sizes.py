import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.errors import InternalError
from headrace.ir import sizes
from headrace.ir.guards import Guards

OPERATIONS = {
    "add": (operator.add, operator.add),
    "sub": (operator.sub, operator.sub),
    "mul": (operator.mul, operator.mul),
    "max": (sizes.maximum, max),
    "min": (sizes.minimum, min),
    "div": (lambda a, b: sizes.floordiv(a, sizes.maximum(b, 1)), lambda a, b: a // max(b, 1)),
    "mod": (lambda a, b: sizes.mod(a, sizes.maximum(b, 1)), lambda a, b: a % max(b, 1)),
}
TREES = st.recursive(
    st.sampled_from(["n", "m", "i", "j"]) | st.integers(-3, 12),
    lambda inner: st.tuples(st.sampled_from(sorted(OPERATIONS)), inner, inner),
    max_leaves=8,
)


def build(tree, leaves, side):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][side](*(build(branch, leaves, side) for branch in tree[1:]))
    return leaves.get(tree, tree)


@settings(derandomize=True, database=None, max_examples=600, deadline=None)
@given(TREES, st.integers(1, 20), st.integers(0, 20), st.integers(0, 99), st.integers(0, 5))
def test_simplification_keeps_the_value_and_the_bounds_hold(tree, n, m, i, j):
    values = {"n": n, "m": m, "i": i % n, "j": j}
    symbols = {name: sizes.symbol(name, 3) for name in "nm"}
    symbols |= {"i": sizes.index_symbol("i", symbols["n"]), "j": sizes.index_symbol("j", 6)}
    size, want = build(tree, symbols, 0), build(tree, values, 1)
    assert sizes.evaluate(size, values) == sizes.substitute(size, values) == want
    assert sizes.low(size) <= want <= sizes.high(size)


def test_an_index_comes_back_out_of_a_flat_offset():
    width = sizes.symbol("w", 5) + 2
    row, column = sizes.index_symbol("row", 9), sizes.index_symbol("column", width)
    assert sizes.same(sizes.floordiv(row * width + column, width), row)
    assert sizes.same(sizes.mod(row * width + column, width), column)


def test_only_comparisons_that_bounds_cannot_settle_leave_guards():
    guards = Guards()
    n = guards.new_symbol(7)
    assert n + 1 > 0
    assert n * 2 == n + n
    assert not guards.recorded
    assert n < 10
    assert n != 3
    assert [str(guard) for guard in guards.recorded.values()] == ["-1*s0 >= -9", "s0 != 3"]
    assert [guard.holds({"s0": 3}) for guard in guards.recorded.values()] == [True, False]


def test_equalities_are_solved_and_nothing_is_asked_afterwards():
    guards = Guards()
    a, b, c = (guards.new_symbol(hint) for hint in (4, 4, 9))
    assert a == b
    assert int(c) == 9
    solved = guards.freeze()
    assert sizes.same(sizes.substitute(a - b + c, solved), 9)
    with pytest.raises(InternalError, match="depends on the value"):
        int(a)
