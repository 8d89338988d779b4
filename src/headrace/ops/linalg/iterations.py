"""Decompositions of small matrices, by the same steps as TensorFlow's.

The maths leaves the sign of each vector open, and for a general matrix the order of the values too.
Both follow from the steps taken, so only the same steps give the same answer. They run in double
precision, and stop where those in a type with the given `eps` would. Where rounding decides a step,
a sign can still differ. Batches have one leading axis.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops.linalg.matrices import host_adjoint

_TINY = np.finfo(np.float64).tiny
_MAX_STEPS_PER_ROW = 40
_NO_CONVERGENCE = "the decomposition did not converge"


def _identities(count: int, size: int, dtype: Any = np.float64) -> Array:
    return np.tile(np.eye(size, dtype=dtype), (count, 1, 1))


def _scaled(x: Array) -> tuple[Array, Array]:
    """With 1 as each matrix's largest magnitude, and the factor that undoes that."""
    peak = np.abs(x).max((1, 2))
    peak[peak == 0] = 1
    return x.astype(np.promote_types(x.dtype, np.float64)) / peak[:, None, None], peak[:, None]


def _reflections(columns: Array) -> Array:
    """For each vector, Householder's matrix that clears all of it but the first element."""
    head, tail = columns[:, 0], (np.abs(columns[:, 1:]) ** 2).sum(1)
    is_clear = tail + head.imag**2 <= _TINY
    norm = np.sqrt(np.abs(head) ** 2 + tail)
    beta = np.where(head.real >= 0, -norm, norm)
    v = columns / np.where(is_clear, 1, head - beta)[:, None]
    v[:, 0] = 1
    tau = np.where(is_clear, 0, 1 - head / beta).conj()
    matrices: Array = np.eye(v.shape[1]) - tau[:, None, None] * v[:, :, None] * v[:, None].conj()
    return matrices


def _reflect(t: Array, basis: Array, span: slice, columns: Array) -> None:
    """A similarity transform of `t`, on the rows and columns in `span`."""
    h = _reflections(columns)
    t[:, span] = h @ t[:, span]
    for x in (t, basis):
        x[:, :, span] = x[:, :, span] @ host_adjoint(h)


def _hessenberg(t: Array) -> Array:
    """Clears `t` below its subdiagonal, and gives the basis in which it has that form."""
    basis = _identities(len(t), t.shape[1], t.dtype)
    for i in range(t.shape[1] - 1):
        _reflect(t, basis, slice(i + 1, None), t[:, i + 1 :, i])
    t[:] = np.triu(t, -1)
    return basis


def _rotate(x: Array, p: int, q: int, angle: Array) -> None:
    """Columns `p` and `q`, in place. `angle` holds the cosines and sines as complex numbers."""
    c, s, first, second = angle.real[:, None], angle.imag[:, None], x[..., p], x[..., q]
    x[..., p], x[..., q] = c * first + s * second, c * second - s * first


def _direction(x: Array, y: Array, is_wanted: Array) -> Array:
    return np.where(is_wanted, (x + 1j * y) / np.hypot(x, y), 1)


def hermitian_eig(lower: Array, eps: float) -> tuple[Array, Array]:
    """From the lower triangles, by the QR algorithm with Wilkinson's shift."""
    t, scale = _scaled(lower + host_adjoint(np.tril(lower, -1)))
    size, each = t.shape[1], np.arange(len(t))
    t[:, range(size), range(size)] = t.diagonal(0, 1, 2).real
    basis = _hessenberg(t)
    t, gaps = t.real.copy(), np.arange(size - 1)
    d, e = t.diagonal(0, 1, 2), t.diagonal(-1, 1, 2)  # views, which follow `t`
    is_coupled = np.ones(e.shape, bool)
    for _ in range(_MAX_STEPS_PER_ROW * size):
        is_coupled &= (e / eps) ** 2 > np.abs(d[:, 1:]) + np.abs(d[:, :-1])
        if not is_coupled.any():
            order = d.argsort(1, kind="stable")
            return d[each[:, None], order] * scale, np.take_along_axis(basis, order[:, None], 2)
        t[:, gaps + 1, gaps] = t[:, gaps, gaps + 1] = e * is_coupled
        last = np.where(is_coupled, gaps, -1).max(1)
        first = np.where(~is_coupled & (gaps <= last[:, None]), gaps, -1).max(1) + 1
        half, corner = (d[each, last] - d[each, last + 1]) / 2, e[each, last]
        root = np.copysign(np.hypot(half, corner), half)
        shift = d[each, last + 1] - corner**2 / (half + root)
        for k in range(first.min(), last.max() + 1):
            x = np.where(first == k, d[:, k] - shift, t[:, k, k - 1])
            z = np.where(first == k, e[:, k], t[:, k + 1, k - 1])
            angle = _direction(x, z, (first <= k) & (k <= last) & (z != 0))
            for matrix in (t, t.swapaxes(1, 2), basis):
                _rotate(matrix, k, k + 1, angle)
    raise InvalidArgumentError(_NO_CONVERGENCE)


def _pivoted_qr(r: Array) -> tuple[Array, Array]:
    """Makes a tall `r` triangular. Gives Q, and the permutation of the columns as a matrix."""
    count, rows, columns = r.shape
    q, permutation, each = _identities(count, rows), _identities(count, columns), np.arange(count)
    for k in range(columns):
        best = k + (r[:, k:, k:] ** 2).sum(1).argmax(1)
        for x in (r, permutation):
            x[each, :, k], x[each, :, best] = x[each, :, best], x[each, :, k]
        h = _reflections(r[:, k:, k])
        r[:, k:], q[:, :, k:] = h @ r[:, k:], q[:, :, k:] @ h
    return q, permutation


def _jacobi_angles(w: Array, p: int, q: int, is_wanted: Array) -> tuple[Array, Array]:
    """The rotations of rows and of columns that make the 2 by 2 block at `p` and `q` diagonal."""
    pp, pq, qp, qq = w[:, p, p], w[:, p, q], w[:, q, p], w[:, q, q]
    skew = qp - pq
    level = _direction((pp + qq) * np.sign(skew), np.abs(skew), is_wanted & (skew != 0))
    c, s = level.real, level.imag
    x, y, z = c * pp + s * qp, c * pq + s * qq, c * qq - s * pq
    tangent = 2 * y / ((x - z) + np.where(x > z, 1, -1) * np.hypot(x - z, 2 * y))
    right = _direction(np.ones_like(y), tangent, is_wanted & (y != 0))
    return level * right, right


def jacobi_svd(matrix: Array, eps: float) -> tuple[Array, Array, Array]:
    """The values and the full U and V of real matrices, by two-sided Jacobi rotations."""
    w, scale = _scaled(matrix)
    count, rows, columns = w.shape
    size = min(rows, columns)
    if rows > columns:
        u, v = _pivoted_qr(w)
    elif rows < columns:
        v, u = _pivoted_qr(w.swapaxes(1, 2))
    else:
        u, v = _identities(count, size), _identities(count, size)
    w = w[:, :size, :size]
    d = w.diagonal(0, 1, 2)
    for _ in range(_MAX_STEPS_PER_ROW):
        is_done = True
        for p, q in np.transpose(np.tril_indices(size, -1)).tolist():
            limit = 2 * eps * np.abs(d).max(1)
            is_wanted = np.maximum(np.abs(w[:, p, q]), np.abs(w[:, q, p])) > limit
            if is_wanted.any():
                is_done = False
                left, right = _jacobi_angles(w, p, q, is_wanted)
                for x, angle in ((w.swapaxes(1, 2), left), (u, left), (w, right), (v, right)):
                    _rotate(x, p, q, angle)
        if is_done:
            u[..., :size] *= np.where(d < 0, -1, 1)[:, None]
            order = (-np.abs(d)).argsort(1, kind="stable")
            for x in (u, v):
                x[..., :size] = np.take_along_axis(x, order[:, None], 2)
            return np.take_along_axis(np.abs(d), order, 1) * scale, u, v
    raise InvalidArgumentError(_NO_CONVERGENCE)


def _francis_step(t: Array, basis: Array, first: int, last: int, eps: float) -> None:
    """One double-shift QR step on the rows from `first` to `last` of a batch of one."""
    m = t[0]
    x, y, w = m[last, last], m[last - 1, last - 1], m[last, last - 1] * m[last - 1, last]
    for start in range(last - 2, first - 1, -1):  # it may begin below two small subdiagonals
        r, s = x - m[start, start], y - m[start, start]
        head = (r * s - w) / m[start + 1, start] + m[start, start + 1]
        v = np.array([head, m[start + 1, start + 1] - m[start, start] - r - s, 0])
        v[2] = m[start + 2, start + 1]
        around = np.abs(m.diagonal()[start - 1 : start + 2]).sum()
        if abs(m[start, start - 1]) * np.abs(v[1:]).sum() < eps * head * around:
            break
    for k in range(start, last):
        span = slice(k, min(k + 3, last + 1))
        _reflect(t, basis, span, v[None] if k == start else t[:, span, k - 1])
    t[:] = np.triu(t, -1)


def schur_order(matrix: Array, eps: float) -> tuple[Array, Array] | None:
    """A real matrix's eigenvalues as they appear in its Schur form, and that form's basis.

    None if it takes the special shifts that break a cycle.
    """
    t, scale = _scaled(matrix[None])
    basis, m = _hessenberg(t), t[0]
    values, floor = np.zeros(len(m), complex), np.abs(m).sum() * eps**2
    last, steps = len(m) - 1, 0
    while last >= 0:
        d = np.abs(m.diagonal())
        is_small = np.abs(m.diagonal(-1)) <= np.maximum((d[1:] + d[:-1]) * eps, floor)
        first = int(np.flatnonzero(is_small[:last]).max(initial=-1)) + 1
        if first:
            m[first, first - 1] = 0
        if last - first > 1:
            if (steps := steps + 1) > _MAX_STEPS_PER_ROW:
                return None
            _francis_step(t, basis, first, last, eps)
            continue
        values[last] = m[last, last]
        if first < last:
            half = (m[first, first] - m[last, last]) / 2
            root = np.sqrt(complex(half**2 + m[last, first] * m[first, last]))
            root = -root if half < 0 and not root.imag else root
            values[[first, last]] = m[last, last] + half + np.array([root, -root])
            if not root.imag:
                angle = _direction(half + root.real, t[:, last, first], np.array(True))
                for x in (t, t.swapaxes(1, 2), basis):
                    _rotate(x, first, last, angle)
        last, steps = first - 1, 0
    return values * scale[0], basis[0]
