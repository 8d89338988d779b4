"""Whatever is released must keep working, so a change to `public_interface.txt` is deliberate.

To add to it: python tests/test_public_interface.py
"""

import dataclasses
import inspect
import re
import tempfile
from pathlib import Path

import click

import headrace
from headrace.cli import COMMANDS, group
from headrace.formats.saved_model.header import TensorInfo
from headrace.runtime.log import Compilation
from headrace.tf_jit.function import Jitted

PINNED = Path(__file__).with_name("public_interface.txt")
DIGITS = Path(__file__).parents[1] / "examples" / "digits" / "model"
SPECIAL_METHODS = "__call__", "__iter__", "__reduce__", "__setitem__"
INTERNAL = {"at_node"}


def parameters(function):
    signature = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    return str(inspect.Signature(bare))


def members(kind, instance=None):
    fields = [x.name for x in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    names = {*vars(kind), *fields, *getattr(instance, "__dict__", ())} - INTERNAL
    for name in sorted(x for x in names if x[0] != "_" or x in SPECIAL_METHODS):
        is_method = inspect.isfunction(member := getattr(kind, name, None))
        yield f"  .{name}{parameters(member) if is_method else ''}"


def python_interface():
    model = headrace.load(DIGITS)
    instances = {type(x): x for x in (model, model.signatures["serving_default"])}
    for module in headrace, headrace.data:
        for name in dir(module):
            item, label = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(item):
                yield label + parameters(item)
            elif hasattr(item, "_fields"):
                yield f"{label}({', '.join(item._fields)})"
            elif inspect.isclass(item):
                yield f"{label}: {item.__base__.__name__}"
                yield from members(item, instances.get(item))
    given = {
        "model.variables": type(model.variables),
        "signature.inputs[name]": TensorInfo,
        "signature.compilations[i]": Compilation,
        "headrace.jit(function)": Jitted,
    }
    for label, kind in given.items():
        yield f"{label}: {kind.__base__.__name__}"
        yield from members(kind)


def commands():
    for name in COMMANDS:
        command = group.get_command(None, name)
        arguments = [x for x in command.params if isinstance(x, click.Argument)]
        yield " ".join(["headrace", name, *(x.human_readable_name for x in arguments)])
        for option in (x for x in command.params if x not in arguments):
            has_default = type(option.default) in (str, int, float)
            facts = {
                " VALUE": not option.is_flag,
                " ...": option.multiple,
                ", required": option.required,
                f", by default {option.default}": has_default,
                f", one of {' '.join(getattr(option.type, 'choices', ()))}": hasattr(
                    option.type, "choices"
                ),
            }
            yield "  " + " ".join(sorted(option.opts)) + "".join(x for x in facts if facts[x])


def c_header():
    with tempfile.TemporaryDirectory() as folder:
        group.main(["compile", str(DIGITS), "-o", folder], standalone_mode=False)
        text = re.sub(r"(?s) */\*.*?\*/", "", (Path(folder) / "model.h").read_text())
    return filter(None, text.splitlines())


def interface():
    return "\n\n".join("\n".join(part()) for part in (python_interface, commands, c_header)) + "\n"


def test_the_public_interface_is_as_pinned():
    assert interface() == PINNED.read_text()


if __name__ == "__main__":
    PINNED.write_text(interface())
