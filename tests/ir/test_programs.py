import textwrap

import pytest

from headrace.dtypes import FLOAT32, INT32
from headrace.errors import InternalError
from headrace.ir.builder import Builder
from headrace.ir.core import Role
from headrace.ir.rewrite import clean
from headrace.ir.text import to_text
from headrace.ir.verify import verify


def ops(block):
    return [x.op for x in block.instructions if x.op not in ("constant", "broadcast")]


def checked_update():
    b = Builder()
    x, total = b.parameter(FLOAT32, (2,)), b.parameter(FLOAT32, (2,), Role.STATE)
    b.check(b.sum(x) < 1, "too large")
    b.write_state(total, b.read_state(total) + x)
    return b.finish([b.read_state(total)])


def test_text_shows_types_and_the_order_of_effects():
    assert to_text(checked_update()) == textwrap.dedent("""\
        program(input %0: float32[2], state %1: float32[2]) from !0 {
          %2: float32[] = reduce(%0, kind=add, axes=[0])
          %3: float32[] = constant(value=1.0)
          %4: bool[] = lt(%2, %3)
          !1 = check(!0, %4, failure=InvalidArgumentError('too large'))
          !2, %5: float32[2] = read(!1, %1)
          %6: float32[2] = add(%5, %0)
          !3 = write(!2, %1, %6)
          return %6
        }
        """)


def swap(instructions, i, j):
    instructions[i], instructions[j] = instructions[j], instructions[i]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda steps: swap(steps, 0, 2), "not defined before"),
        (lambda steps: swap(steps, 3, 4), "chain of tokens"),
        (lambda steps: setattr(steps[5].results[0], "shape", (3,)), "cannot take"),
        (lambda steps: setattr(steps[4], "operands", steps[0].operands), "no state parameter"),
    ],
)
def test_the_verifier_finds_damage(damage, message):
    program = checked_update()
    verify(program)
    damage(program.body.instructions)
    with pytest.raises(InternalError, match=message):
        verify(program)


def test_a_loop_keeps_only_the_state_that_changes_and_is_needed():
    b = Builder()
    x, scale = b.parameter(FLOAT32, (4,)), b.parameter(FLOAT32, (4,))

    def body(i, y, same, unused):
        return i + 1, y * b.exp(same), same, unused + y

    _, y, _, _ = b.while_loop(lambda i, *_: i < 3, body, [b.const(0, INT32), x, scale, x])
    program = clean(b.finish([y]))
    assert ops(program.body) == ["exp", "while"]
    assert ops(program.body.instructions[-1].blocks[1]) == ["add", "mul"]


@pytest.mark.parametrize(
    ("formula", "is_dropped"),
    [
        (lambda x: x * 1, True),
        (lambda x: x - 0.0, True),
        (lambda x: x + -0.0, True),
        (lambda x: x + 0.0, False),  # -0 + 0 is +0
        (lambda x: x * 0, False),  # infinity times zero is NaN
        (lambda x: x - x, False),
    ],
)
def test_only_exact_identities_are_used(formula, is_dropped):
    b = Builder()
    x = b.parameter(FLOAT32, (4,))
    assert (formula(x) is x) == is_dropped
    assert formula(x).constant is None
