"""The arithmetic of each optimiser. A rule gives its variables' new values, in their order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.elementary import sign
from headrace.ops.state.optimizers import optimizer

Values = tuple[Value, ...]


def _shrink(b: OpBuilder, x: Value, l1: Value, scale: Value) -> Value:
    """Move towards zero by `l1 * scale`, and stop there."""
    return b.select(l1 > 0, sign(b, x) * b.maximum(b.abs(x) - l1 * scale, 0), x)


def _is_sparse(b: OpBuilder) -> bool:
    return "Sparse" in b.node_op


def _blend(b: OpBuilder, average: Value, sample: Value, decay: Value) -> Value:
    if _is_sparse(b):  # the same, but that an infinite average stays so
        return average * decay + sample * (1 - decay)
    return average + (sample - average) * (1 - decay)


@optimizer("GradientDescent", sparse=False)
def gradient_descent(b: OpBuilder, var: Value, lr: Value, grad: Value) -> Values:
    return (var - grad * lr,)


@optimizer("Momentum")
def momentum_descent(
    b: OpBuilder,
    var: Value,
    accum: Value,
    lr: Value,
    grad: Value,
    momentum: Value,
    *,
    use_nesterov: bool,
) -> Values:
    accum = accum * momentum + grad
    return var - (grad + accum * momentum if use_nesterov else accum) * lr, accum


@optimizer("KerasMomentum", references=False)
def keras_momentum(
    b: OpBuilder,
    var: Value,
    velocity: Value,
    lr: Value,
    grad: Value,
    momentum: Value,
    *,
    use_nesterov: bool,
) -> Values:
    velocity = velocity * momentum - grad * lr
    return var + (velocity * momentum - grad * lr if use_nesterov else velocity), velocity


@optimizer("Adagrad")
def adagrad(
    b: OpBuilder, var: Value, accum: Value, lr: Value, grad: Value, *, update_slots: bool
) -> Values:
    return adagrad_v2(b, var, accum, lr, None, grad, update_slots=update_slots)


@optimizer("AdagradV2")
def adagrad_v2(
    b: OpBuilder,
    var: Value,
    accum: Value,
    lr: Value,
    epsilon: Value | None,
    grad: Value,
    *,
    update_slots: bool,
) -> Values:
    accum = accum + grad * grad if update_slots else accum
    root = b.sqrt(accum) if epsilon is None else b.sqrt(accum) + epsilon
    return var - grad * lr / root, accum


@optimizer("Adadelta")
def adadelta(
    b: OpBuilder,
    var: Value,
    accum: Value,
    accum_update: Value,
    lr: Value,
    rho: Value,
    epsilon: Value,
    grad: Value,
) -> Values:
    accum = accum * rho + grad * grad * (1 - rho)
    step = b.sqrt(accum_update + epsilon) / b.sqrt(accum + epsilon) * grad
    return var - step * lr, accum, accum_update * rho + step * step * (1 - rho)


@optimizer("RMSProp")
def rms_prop(
    b: OpBuilder,
    var: Value,
    ms: Value,
    mom: Value,
    lr: Value,
    rho: Value,
    momentum: Value,
    epsilon: Value,
    grad: Value,
) -> Values:
    ms = _blend(b, ms, grad * grad, rho)
    mom = mom * momentum + grad * lr / b.sqrt(ms + epsilon)
    return var - mom, ms, mom


@optimizer("CenteredRMSProp")
def centered_rms_prop(
    b: OpBuilder,
    var: Value,
    mg: Value,
    ms: Value,
    mom: Value,
    lr: Value,
    rho: Value,
    momentum: Value,
    epsilon: Value,
    grad: Value,
) -> Values:
    mg, ms = _blend(b, mg, grad, rho), _blend(b, ms, grad * grad, rho)
    mom = mom * momentum + grad * lr / b.sqrt(ms - mg * mg + epsilon)
    return var - mom, mg, ms, mom


def _unbiased_rate(b: OpBuilder, lr: Value, beta1_power: Value, beta2_power: Value) -> Value:
    return lr * b.sqrt(1 - beta2_power) / (1 - beta1_power)


@optimizer("Adam", sparse=False)
def adam(
    b: OpBuilder,
    var: Value,
    m: Value,
    v: Value,
    beta1_power: Value,
    beta2_power: Value,
    lr: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    grad: Value,
    *,
    use_nesterov: bool,
) -> Values:
    m, v = _blend(b, m, grad, beta1), _blend(b, v, grad * grad, beta2)
    direction = grad * (1 - beta1) + beta1 * m if use_nesterov else m
    rate = _unbiased_rate(b, lr, beta1_power, beta2_power)
    return var - direction * rate / (b.sqrt(v) + epsilon), m, v


@optimizer("AdamWithAmsgrad", sparse=False, references=False)
def amsgrad(
    b: OpBuilder,
    var: Value,
    m: Value,
    v: Value,
    vhat: Value,
    beta1_power: Value,
    beta2_power: Value,
    lr: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    grad: Value,
) -> Values:
    m, v = _blend(b, m, grad, beta1), _blend(b, v, grad * grad, beta2)
    vhat = b.select(vhat < v, v, vhat)
    rate = _unbiased_rate(b, lr, beta1_power, beta2_power)
    return var - m * rate / (b.sqrt(vhat) + epsilon), m, v, vhat


@optimizer("AdaMax", sparse=False)
def ada_max(
    b: OpBuilder,
    var: Value,
    m: Value,
    v: Value,
    beta1_power: Value,
    lr: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    grad: Value,
) -> Values:
    m, v = _blend(b, m, grad, beta1), beta2 * v
    v = b.select(v < b.abs(grad), b.abs(grad), v)
    return var - lr / (1 - beta1_power) * (m / (v + epsilon)), m, v


@optimizer("AddSign", sparse=False)
def add_sign(
    b: OpBuilder,
    var: Value,
    m: Value,
    lr: Value,
    alpha: Value,
    sign_decay: Value,
    beta: Value,
    grad: Value,
) -> Values:
    m = m * beta + grad * (1 - beta)
    return var - lr * (alpha + sign_decay * sign(b, grad) * sign(b, m)) * grad, m


@optimizer("PowerSign", sparse=False)
def power_sign(
    b: OpBuilder,
    var: Value,
    m: Value,
    lr: Value,
    logbase: Value,
    sign_decay: Value,
    beta: Value,
    grad: Value,
) -> Values:
    m = m * beta + grad * (1 - beta)
    return var - lr * b.exp(logbase * sign_decay * sign(b, grad) * sign(b, m)) * grad, m


@optimizer("ProximalGradientDescent")
def proximal_descent(
    b: OpBuilder, var: Value, lr: Value, l1: Value, l2: Value, grad: Value
) -> Values:
    return (_shrink(b, var - grad * lr, l1, lr) / (1 + l2 * lr),)


def _check_regularisation(b: OpBuilder, scalars: Mapping[str, Value]) -> None:
    lr = b.widen(scalars["lr"])
    may_be_zero = b.context.node.attrs.get("multiply_linear_by_lr")
    b.check(lr >= 0 if may_be_zero else lr > 0, "lr must be positive, but is {}", lr)
    for name in "l1", "l2", "l2_shrinkage":
        if name in scalars:
            b.check(scalars[name] >= 0, f"{name} must not be negative")


@optimizer("ProximalAdagrad", limits=_check_regularisation)
def proximal_adagrad(
    b: OpBuilder, var: Value, accum: Value, lr: Value, l1: Value, l2: Value, grad: Value
) -> Values:
    accum = accum + grad * grad
    return *proximal_descent(b, var, lr / b.sqrt(accum), l1, l2, grad), accum


@optimizer("AdagradDA")
def adagrad_dual_averaging(
    b: OpBuilder,
    var: Value,
    total: Value,
    squares: Value,
    grad: Value,
    lr: Value,
    l1: Value,
    l2: Value,
    global_step: Value,
) -> Values:
    total, squares = total + grad, squares + grad * grad
    steps = b.convert(global_step, var.dtype)
    return -lr * _shrink(b, total, l1, steps) / (l2 * steps * lr + b.sqrt(squares)), total, squares


def _check_ftrl(b: OpBuilder, scalars: Mapping[str, Value]) -> None:
    if _is_sparse(b):  # TensorFlow's dense kernels take any values
        _check_regularisation(b, scalars)
        b.check(scalars["lr_power"] <= 0, "lr_power must not be positive")


@optimizer("Ftrl", limits=_check_ftrl)
def ftrl(b: OpBuilder, *inputs: Value, multiply_linear_by_lr: bool) -> Values:
    """The second version, less its shrinkage."""
    arguments: list[Any] = [*inputs[:-1], None, inputs[-1]]
    return ftrl_v2(b, *arguments, multiply_linear_by_lr=multiply_linear_by_lr)


@optimizer("FtrlV2", limits=_check_ftrl)
def ftrl_v2(
    b: OpBuilder,
    var: Value,
    accum: Value,
    linear: Value,
    grad: Value,
    lr: Value,
    l1: Value,
    l2: Value,
    l2_shrinkage: Value | None,
    lr_power: Value,
    *,
    multiply_linear_by_lr: bool,
) -> Values:
    def rate_scale(x: Value) -> Value:
        return b.select(b.equal(lr_power, -0.5), b.sqrt(x), b.pow(x, -lr_power))

    new_accum = accum + grad * grad
    pull = grad if l2_shrinkage is None else grad + 2 * l2_shrinkage * var
    scale = rate_scale(new_accum)
    growth = scale - rate_scale(accum)
    if multiply_linear_by_lr:
        pull, l1, l2 = pull * lr, l1 * lr, l2 * lr
    else:
        growth, scale = growth / lr, scale / lr
    linear = linear + (pull - growth * var)
    curvature = scale + 2 * l2
    if _is_sparse(b):  # the same, but that a NaN is passed on
        var = (b.clip(linear, -l1, l1) - linear) / curvature
    else:
        var = b.select(b.abs(linear) > l1, (l1 * sign(b, linear) - linear) / curvature, 0)
    return var, new_accum, linear
