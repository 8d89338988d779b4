import numpy as np
import tensorflow as tf
from op_cases import Case, Program, f32, i32, normal, strings

v1, raw = tf.compat.v1, tf.raw_ops


def after(effect, read):
    with tf.control_dependencies([effect]):
        return read()


def resource_updates(x):
    v = v1.Variable(normal(3), use_resource=True)
    before = v.read_value()
    added = after(before, lambda: v.assign_add(x, read_value=False))
    between = after(added, v.read_value)
    taken = after(between, lambda: v.assign_sub(before, read_value=False))
    hint = raw.DisableCopyOnRead(resource=v.handle)
    facts = raw.VariableShape(input=v.handle), v.is_initialized(), hint
    return before, between, after(taken, v.read_value), facts


def reference_updates(x):
    v = v1.Variable(normal(3), use_resource=False)
    added = raw.AssignAdd(ref=v, value=x)
    return raw.Snapshot(
        input=raw.AssignSub(ref=added, value=f32([1, 2, 3]))
    ), v1.is_variable_initialized(v)


def identity_aliases_a_reference(x):
    v = v1.Variable(f32([1]), use_resource=False)
    alias = tf.identity(v)
    return after(after(alias, lambda: v.assign_add(x)), lambda: raw.Relu(features=alias))


def reshaping_assignment(x):
    v = v1.Variable(f32([1]), shape=[None], use_resource=True)
    old = v.read_value()
    return old, after(after(old, lambda: v.assign(x, read_value=False)), v.read_value)


def first_version(x):
    v = raw.Variable(shape=[], dtype=tf.float32)
    return raw.Assign(ref=v, value=x)


def uninitialised(x):
    return raw.ReadVariableOp(resource=raw.VarHandleOp(dtype=tf.float32, shape=[]), dtype=x.dtype)


def counters(x):
    old, new = (v1.Variable(0, use_resource=resource) for resource in (False, True))
    return raw.CountUpTo(ref=old, limit=2), raw.ResourceCountUpTo(
        resource=new.handle, limit=5, T=tf.int32
    )


def temporary(x):
    v = raw.TemporaryVariable(shape=[3], dtype=tf.float32, var_name="t")
    return raw.DestroyTemporaryVariable(ref=raw.Assign(ref=v, value=x), var_name="t")


def destroyed(x):
    v = v1.Variable(1.0, use_resource=True)
    return after(raw.DestroyResourceOp(resource=v.handle), v.is_initialized)


def string_variable(x):
    v = v1.Variable([b"a", b"b"], use_resource=True)
    old = v.read_value()
    return old, after(old, lambda: v.assign(x, read_value=False))


THREE = [(normal(3, seed=seed),) for seed in range(3)]

CASES = [
    Program(
        "AssignAddVariableOp AssignSubVariableOp ReadVariableOp VarHandleOp VariableShape "
        "VarIsInitializedOp DisableCopyOnRead",
        "in_order",
        resource_updates,
        THREE,
    ),
    Program(
        "AssignAddVariableOp", "wrong_shape", resource_updates, [(normal(1),), *THREE], error=True
    ),
    Program(
        "AssignAdd AssignSub VariableV2 IsVariableInitialized", "chain", reference_updates, THREE
    ),
    Program("Identity", "aliases", identity_aliases_a_reference, [(f32([1]),)] * 2),
    Program("AssignVariableOp", "same_shape", reshaping_assignment, [(f32([4]),), (f32([5]),)]),
    Program(
        "AssignVariableOp", "new_shape", reshaping_assignment, [*THREE, (normal(2),)], host=True
    ),
    Program(
        "AssignVariableOp", "strings", string_variable, [(strings(["c", "d"]),)] * 2, host=True
    ),
    Program("Assign Variable", "initialises", first_version, [(f32(1),), (f32(2),)], host=True),
    Program("ReadVariableOp", "uninitialised", uninitialised, [(f32(1),)], error=True),
    Program("CountUpTo ResourceCountUpTo", "limit", counters, [(f32(0),)] * 3, error=True),
    Program("TemporaryVariable DestroyTemporaryVariable", "round_trip", temporary, THREE),
    Program("DestroyResourceOp", "variable", destroyed, [(f32(0),)]),
    Case("ShardedFilename", "padded", basename=strings("a"), shard=i32(1), num_shards=i32(12)),
    Case("ShardedFilespec", "padded", basename=strings("a"), num_shards=np.int32(12)),
]
