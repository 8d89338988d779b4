"""Rewrite docs/ops.md from the registry of ops, and from op_docs.toml."""

from __future__ import annotations

import re
import textwrap
import tomllib
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from headrace import dtypes
from headrace.graph import op_table
from headrace.graph.op_table import OWN_OPS
from headrace.ops.registry import definitions

DATA = Path(__file__).with_name("op_docs.toml")
PAGE = Path(__file__).parent.parent / "docs" / "ops.md"

MOST_LISTED = 28

INTRODUCTION = """\
# Ops

<!-- Written by scripts/generate_op_docs.py. Run it again instead of editing this page. -->

headrace supports {total} ops: {compiled} are compiled and {host} run on the host.
`headrace show MODEL` lists any that a model needs and headrace lacks, and
[you can add them](custom-ops.md).

A *compiled* op becomes native code, fused with its neighbours. A *host* op runs in Python and
NumPy, which the program calls. A node of a compiled op still runs on the host if its rank cannot be
known while compiling; `headrace explain MODEL` says which nodes do. TF1's `Enter`, `Exit` and
`NextIteration` are not counted: they become compiled loops where they can.

These string ops are compiled only in their usual forms:

| Ops | Run on the host for |
|---|---|
| `StringLower`, `StringUpper` | `encoding="utf-8"` |
| `UnicodeDecode`, `UnicodeDecodeWithOffsets`, `UnicodeTranscode` | Input that is not in UTF-8 |
| `StaticRegexFullMatch`, `StaticRegexReplace` | Patterns with flags, `\\b`, an anchor inside a \
group, or an automaton of over 64 states. Replacing with a part of the match, or with a pattern \
that can match nothing. |
| `RegexFullMatch`, `RegexReplace` | The same, and a pattern or a rewrite that is not constant |

[Model families](models.md) says what runs of JAX's exports, TensorFlow Text and decision forests.

## Beside XLA

XLA compiles {xla} ops on the CPU in TensorFlow {version}.
headrace compiles {shared} of them ({share:.1%}). These are the others:

| Op | In headrace | Why |
|---|---|---|
"""

UNSUPPORTED = """
## What is not supported

These are all the other ops that TensorFlow, TensorFlow Text and YDF's `ydf_tf` register.
A model may hold them, as long as the call does not reach one.

| Family | Ops | Why |
|---|---|---|
"""

DIFFERENCES = """
## Differences from TensorFlow

Results and errors follow TensorFlow's own CPU kernels, not XLA's. They differ only by rounding,
and where TensorFlow itself does not settle the result:

| Op | In headrace |
|---|---|
"""

REFUSALS = """
Two rare kinds of input raise `UnimplementedError`:

- A JPEG with unusual subsampling, such as 4:1:0, under `INTEGER_ACCURATE` together with
  `fancy_upscaling=False` or with some crops.
- Text in some of ICU's encodings that have modes, such as SCSU, ISCII and double-byte EBCDIC.
"""


def family(op: str) -> str:
    """The subpackage of `headrace.ops` that defines it, for floats if there are several."""
    found = definitions()[op]  # in the order in which their modules happened to be imported
    usual = [each for each in found if each.covers({"T": dtypes.FLOAT32})] or found
    functions = (getattr(each.function, "func", each.function) for each in usual)
    return min(function.__module__.split(".")[2] for function in functions)


def unsupported(families: list[dict[str, str]], known: Collection[str]) -> str:
    """An op goes to the first family whose pattern it matches. Long lists are cut short."""
    left = {*op_table.names(), *(op for ops in op_table.libraries().values() for op in ops)}
    left, text = left - {*known}, UNSUPPORTED
    for each in families:
        ops = sorted(op for op in left if re.fullmatch("|".join(each["ops"].split()), op))
        if not ops:
            raise SystemExit(f"remove the family {each['name']!r} from {DATA.name}")
        shown = ops if len(ops) <= MOST_LISTED else ops[:: len(ops) // 3][:3]
        rest = f" and {len(ops) - len(shown)} more" if shown != ops else ""
        text += (
            f"| {each['name']} | {', '.join(f'`{op}`' for op in shown)}{rest} | {each['why']} |\n"
        )
        left -= {*ops}
    if left:
        raise SystemExit(f"give these ops a family in {DATA.name}: {sorted(left)}")
    return text


def page() -> str:
    data = tomllib.loads(DATA.read_text())
    xla, reasons = set(data["ops"].split()), data["reasons"]
    known = {op: found for op, found in definitions().items() if op not in OWN_OPS}
    compiled = {op for op, found in known.items() if not all(each.on_host for each in found)}
    if odd := sorted((xla - compiled) ^ reasons.keys()):
        raise SystemExit(f"add or remove the reasons for these ops in {DATA.name}: {odd}")
    text = INTRODUCTION.format(
        total=len(known),
        compiled=len(compiled),
        host=len(known) - len(compiled),
        xla=len(xla),
        version=data["tensorflow"],
        shared=len(xla & compiled),
        share=len(xla & compiled) / len(xla),
    )
    for op in sorted(reasons):
        text += f"| `{op}` | {'host' if op in known else 'unsupported'} | {reasons[op]} |\n"
    text += unsupported(data["unsupported"], known) + DIFFERENCES
    text += "".join(f"| {ops} | {how} |\n" for ops, how in data["differences"].items())
    text += REFUSALS
    families = defaultdict(list)
    for op in sorted(known):
        families[family(op)].append(op)
    for name, ops in sorted(families.items()):
        text += f"\n## {name.replace('_', ' ').capitalize()}\n"
        for label, is_compiled in (("Compiled", True), ("Host", False)):
            if chosen := [op for op in ops if (op in compiled) == is_compiled]:
                listed = f"**{label} ({len(chosen)}):** {', '.join(chosen)}"
                text += f"\n{textwrap.fill(listed, 100)}\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
    print(f"Wrote {PAGE}")
