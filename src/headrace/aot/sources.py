"""The C text that comes with an object: its header, and an example."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from headrace import dtypes
from headrace.aot.c_names import element_type, identifiers, quoted
from headrace.aot.lowering import Method, Tensor, states_of
from headrace.aot.systems import System
from headrace.backends.cpu.c_abi.interface import MESSAGE_BYTES
from headrace.errors import StatusCode
from headrace.runtime.feeds import describe
from headrace.runtime.warm_up import typical_shape


def _to_link(name: str, system: System) -> str:
    return " ".join([system.object_file.format(name=name), *system.libraries])


def header(name: str, target: str, system: System, methods: Sequence[Method]) -> str:
    upper = name.upper()
    codes = (code for code in StatusCode if code is not StatusCode.UNAVAILABLE)  # a server's
    statuses = ",\n".join(f"    {upper}_{code.name} = {code.value}" for code in codes)
    variables = "".join(
        f"\n *   {quoted(state.name)}: {describe(state.dtype, state.content.shape)}"
        for state in states_of(methods)
        if state.name
    )
    signatures = "\n".join(_signature(name, method) for method in methods)
    if any(x.dtype == dtypes.STRING for each in methods for x in (*each.inputs, *each.outputs)):
        signatures = _string_type(name) + signatures
    return f"""\
/* Made by `headrace compile`, for {system.title} on {target}.
 * Link with {_to_link(name, system)}. */
#ifndef HEADRACE_{name}_H
#define HEADRACE_{name}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _MSC_VER
#pragma comment(lib, "legacy_stdio_definitions") /* for snprintf */
#endif

#ifdef __cplusplus
extern "C" {{
#endif

/* What the functions return. The numbers are TensorFlow's. */
enum {{
{statuses}
}};

/* A function that fails puts the reason here. It may be given NULL instead. */
typedef struct {{
    char message[{MESSAGE_BYTES}];
}} {name}_error;

/* The weights, variables, threads and memory of one run at a time. */
typedef struct {name}_handle {name}_handle;

/* `weights` is the path of {name}.weights. With 0 for `threads`, there is one for each core. */
int {name}_open(const char *weights, int threads, {name}_handle **handle, {name}_error *error);

/* Ends the threads and frees everything, outputs included. NULL is allowed. */
void {name}_close({name}_handle *handle);

/* The memory of a variable that the model writes, to read or change between runs.
 * {"They are:" + variables if variables else "This model has none."}
 */
int {name}_variable({name}_handle *handle, const char *name, void **data, size_t *bytes,
    {name}_error *error);

/* Tensors are dense and row-major. Fill in all of each input's shape; ? is a size of your choice.
 * A run fills in the outputs. Their data is the handle's, and lasts until the second run after it
 * starts, so it can be an input of the next. */

{signatures}
#ifdef __cplusplus
}}
#endif

#endif
"""


def _string_type(name: str) -> str:
    return f"""\
/* An element of a tensor of strings: any bytes, with no zero at their end. */
typedef struct {{
    const char *data;
    size_t size;
}} {name}_string;

"""


def _signature(name: str, method: Method) -> str:
    prefix = method.prefix
    return f"""\
/* Signature {quoted(method.name)} */
{_struct(name, f"{prefix}_inputs", method.inputs)}
{_struct(name, f"{prefix}_outputs", method.outputs)}
int {prefix}_run({name}_handle *handle, const {prefix}_inputs *inputs, {prefix}_outputs *outputs,
    {name}_error *error);
"""


def _struct(library: str, name: str, tensors: Sequence[Tensor]) -> str:
    members = []
    for member, (key, dtype, shape) in zip(identifiers(x.name for x in tensors), tensors):
        sizes = f" int64_t shape[{len(shape)}];" if shape else ""
        declared = f"struct {{ const {element_type(dtype, library)} *data;{sizes} }} {member};"
        members.append(f"    {declared} /* {quoted(key)}: {describe(dtype, shape)} */")
    return "\n".join(["typedef struct {", *(members or ["    char none;"]), f"}} {name};\n"])


def example(name: str, system: System, method: Method) -> str:
    members = identifiers(x.name for x in method.inputs)
    filling = "".join(_filling(name, *pair) for pair in zip(members, method.inputs))
    printing = "".join(map(_printing, identifiers(x.name for x in method.outputs), method.outputs))
    freeing = "".join(f"    free({member}_data);\n" for member in members)
    return f"""\
/* Runs the model once, on made-up inputs.
 *   cc example.c {_to_link(name, system)} -o example && ./example [{name}.weights]
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "{name}.h"

/* The weights file beside this program, or else the one in the current folder. */
static const char *find_weights(const char *program) {{
    static char path[4096];
#ifdef _WIN32
    const char *slash = strrchr(program, '\\\\');
#else
    const char *slash = strrchr(program, '/');
#endif
    int length = slash ? (int)(slash + 1 - program) : 0;
    snprintf(path, sizeof path, "%.*s{name}.weights", length, program);
    FILE *file = fopen(path, "rb");
    if (!file) return "{name}.weights";
    fclose(file);
    return path;
}}

int main(int argc, char **argv) {{
    {name}_handle *handle;
    {name}_error error;
    if ({name}_open(argc > 1 ? argv[1] : find_weights(argv[0]), 0, &handle, &error)) {{
        fprintf(stderr, "%s\\n", error.message);
        return 1;
    }}

    {method.prefix}_inputs inputs;
    memset(&inputs, 0, sizeof inputs);
{filling}
    {method.prefix}_outputs outputs;
    int status = {method.prefix}_run(handle, &inputs, &outputs, &error);
    if (status != {name.upper()}_OK) {{
        fprintf(stderr, "%s\\n", error.message);
    }} else {{
{printing}    }}

{freeing}    {name}_close(handle);
    return status;
}}
"""


def _filling(library: str, member: str, tensor: Tensor) -> str:
    dtype, shape = tensor.dtype, typical_shape(tensor.shape)
    kind, data = element_type(dtype, library), f"{member}_data"
    count = math.prod(shape) * (2 if dtypes.is_complex(dtype) else 1)
    one = int(np.ones((), dtype).view(np.uint16)) if dtypes.is_half(dtype) else 1
    value = f'({kind}){{"", 0}}' if dtype == dtypes.STRING else one
    lines = [
        f"{kind} *{data} = malloc({max(count, 1)} * sizeof({kind}));",
        f"for (int64_t i = 0; {data} && i < {count}; i++) {data}[i] = {value};",
        f"inputs.{member}.data = {data};",
        *(f"inputs.{member}.shape[{axis}] = {size};" for axis, size in enumerate(shape)),
    ]
    return "".join(f"    {line}\n" for line in lines)


def _printing(member: str, tensor: Tensor) -> str:
    shape = [f"outputs.{member}.shape[{axis}]" for axis in range(len(tensor.shape))]
    template = f"{member}: {dtypes.name(tensor.dtype)}[{', '.join(['%lld'] * len(shape))}]"
    arguments = "".join(f", (long long){size}" for size in shape)
    lines = [f'printf("{template}"{arguments});']
    unless_empty, first = (
        f"if ({' && '.join(shape)}) " if shape else "",
        f"outputs.{member}.data[0]",
    )
    if tensor.dtype == dtypes.STRING:
        lines.append(f'{unless_empty}printf(", first %.*s", (int){first}.size, {first}.data);')
    elif not dtypes.is_half(tensor.dtype):
        lines.append(f'{unless_empty}printf(", first %g", (double){first});')
    return "".join(f"        {line}\n" for line in [*lines, 'printf("\\n");'])
