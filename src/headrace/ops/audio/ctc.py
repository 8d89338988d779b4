"""Connectionist temporal classification. Logits have the shape [steps, batch, classes]."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.dtypes import FLOAT64, INT64, Array
from headrace.errors import FailedPreconditionError, InvalidArgumentError
from headrace.ir.core import Value
from headrace.ops.audio.beam_search import best_paths
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import flatten_rows, require_below, require_rank, rows_as_sparse
from headrace.ops.registry import host_kernel
from headrace.ops.sparse.coordinates import checked


def _check_lengths(logits: Array, lengths: Array) -> None:
    require_rank(3, inputs=logits)
    require_rank(1, sequence_length=lengths)
    if not logits.shape[1] or not logits.shape[2]:
        raise InvalidArgumentError(f"logits of shape {list(logits.shape)} have nothing to decode")
    if len(lengths) != logits.shape[1] or lengths.max() > len(logits):
        raise FailedPreconditionError(f"the lengths do not suit logits of {list(logits.shape)}")


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    normalised: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return normalised


def _greedy_shapes(b: OpBuilder, logits: Value, lengths: Value) -> Any:
    return (None, 2), (None,), (2,), (lengths.size, 1)


@host_kernel("CTCGreedyDecoder", shapes=_greedy_shapes)
def greedy_decoder(
    logits: Array, lengths: Array, *, merge_repeated: bool, blank_index: int
) -> tuple[Array, ...]:
    _check_lengths(logits, lengths)
    if not -logits.shape[2] <= blank_index < logits.shape[2]:
        raise InvalidArgumentError(f"blank_index {blank_index} is not one of the classes")
    if np.isnan(logits).any():  # a NaN wins only as the first class
        logits = np.where(np.isnan(logits) & (np.arange(logits.shape[2]) > 0), -np.inf, logits)
    labels, is_inside = logits.argmax(axis=2).T, np.arange(len(logits)) < lengths[:, None]
    is_emitted = is_inside & (labels != blank_index % logits.shape[2])
    if merge_repeated:
        is_emitted[:, 1:] &= labels[:, 1:] != labels[:, :-1]
    costs = np.where(is_inside, -logits.max(axis=2).T, 0).sum(axis=1, keepdims=True)
    return *rows_as_sparse(labels[is_emitted], is_emitted.sum(axis=1)), costs


def _beam_shapes(b: OpBuilder, logits: Value, lengths: Value, *, top_paths: int) -> Any:
    return *([shape] * top_paths for shape in [(None, 2), (None,), (2,)]), (lengths.size, top_paths)


@host_kernel("CTCBeamSearchDecoder", shapes=_beam_shapes)
def beam_search_decoder(
    logits: Array, lengths: Array, *, beam_width: int, top_paths: int, merge_repeated: bool
) -> tuple[Any, ...]:
    _check_lengths(logits, lengths)
    steps, found = _log_softmax(logits), []
    for row, length in enumerate(lengths.clip(0)):
        found.append(best_paths(steps[:length, row], beam_width, top_paths))
    decoded = []
    for paths in zip(*found):
        rows = [_collapsed(labels) if merge_repeated else labels for labels, _ in paths]
        decoded.append(rows_as_sparse(*flatten_rows(rows, INT64)))
    return *zip(*decoded), np.array(
        [[score for _, score in paths] for paths in found], logits.dtype
    )


def _collapsed(labels: Sequence[int]) -> list[int]:
    return [label for label, _ in itertools.groupby(labels)]


def _targets(
    indices: Array, values: Array, batch: int, blank: int, collapse: bool
) -> list[list[int]]:
    require_rank(2, labels_indices=indices)
    checked(indices, values, np.array([batch, 0])).require_ordered()
    require_below(batch, indices[:, 0], "the labels' row")
    targets: list[list[int]] = []
    for row in np.split(values, indices[:, 0].searchsorted(np.arange(1, batch))):
        if not row.size:
            raise InvalidArgumentError(f"row {len(targets)} has no labels")
        labels = [label for label in row.tolist() if label < blank]  # the rest is padding
        if row[: len(labels)].tolist() != labels or min(labels, default=0) < 0:
            raise InvalidArgumentError(f"the labels {row.tolist()} must be in [0, {blank})")
        targets.append(_collapsed(labels) if collapse else labels)
    return targets


def _arrivals(emissions: Array, states: Array, blank: int, merge_repeated: bool) -> Array:
    """The log probability of being in each state at each step, before that step's emission."""
    may_stay = (states == blank) | merge_repeated
    may_skip = (states[2:] != blank) & ((states[2:] != states[:-2]) | (not merge_repeated))
    stay, skip = (np.where(allowed, 0, -np.inf) for allowed in (may_stay, may_skip))
    table = np.full(emissions.shape, -np.inf)
    table[0, :2] = 0
    for step in range(1, len(table)):
        before, now = table[step - 1] + emissions[step - 1], table[step]
        now[:] = before + stay
        now[1:] = np.logaddexp(now[1:], before[:-1])
        now[2:] = np.logaddexp(now[2:], before[:-2] + skip)
    return table


def _loss(steps: Array, labels: list[int], merge_repeated: bool) -> tuple[float, Array]:
    """Of one sequence, with its gradient, by the forward-backward algorithm."""
    blank = steps.shape[1] - 1
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    emissions = steps[:, states]
    forward = _arrivals(emissions, states, blank, merge_repeated)
    backward = _arrivals(emissions[::-1, ::-1], states[::-1], blank, merge_repeated)[::-1, ::-1]
    through = forward + emissions + backward
    total, gradient = np.logaddexp.reduce(through[0]), np.exp(steps)
    if total != -np.inf:
        np.subtract.at(gradient.T, states, np.exp(through - total).T)
    return -total, gradient


def _loss_shapes(b: OpBuilder, logits: Value, indices: Value, labels: Value, lengths: Value) -> Any:
    return (lengths.size,), logits.shape


@host_kernel("CTCLoss", shapes=_loss_shapes)
def ctc_loss(
    logits: Array,
    label_indices: Array,
    label_values: Array,
    lengths: Array,
    *,
    preprocess_collapse_repeated: bool,
    ctc_merge_repeated: bool,
    ignore_longer_outputs_than_inputs: bool,
) -> tuple[Array, Array]:
    require_rank(3, inputs=logits)
    _, batch, classes = logits.shape
    if lengths.shape != (batch,) or not logits.size:
        raise InvalidArgumentError(f"the lengths do not suit logits of {logits.shape}")
    require_below(len(logits) + 1, lengths, "sequence length")
    targets = _targets(
        label_indices, label_values, batch, classes - 1, preprocess_collapse_repeated
    )
    label_counts = np.bincount(label_indices[:, 0])
    steps = _log_softmax(logits.astype(FLOAT64))
    losses, gradient = np.zeros(batch, logits.dtype), np.zeros(logits.shape, logits.dtype)
    for row, (labels, length) in enumerate(zip(targets, lengths.tolist())):
        if length >= label_counts[row]:
            losses[row], gradient[:length, row] = _loss(
                steps[:length, row], labels, ctc_merge_repeated
            )
        elif not ignore_longer_outputs_than_inputs:
            raise InvalidArgumentError(
                f"row {row} has {label_counts[row]} labels for {length} steps"
            )
    return losses, gradient


@host_kernel("CTCLossV2", shapes=_loss_shapes)
def ctc_loss_with_blank_first(
    logits: Array,
    label_indices: Array,
    label_values: Array,
    lengths: Array,
    *,
    preprocess_collapse_repeated: bool,
    ctc_merge_repeated: bool,
    ignore_longer_outputs_than_inputs: bool,
) -> tuple[Array, Array]:
    """What a model saved for a GPU holds. Its blank is class 0."""
    require_rank(3, inputs=logits)
    if ((label_values < 1) | (label_values >= logits.shape[2])).any():
        raise InvalidArgumentError(f"the labels must be in [1, {logits.shape[2]})")
    losses, gradient = ctc_loss(
        np.roll(logits, -1, axis=2),
        label_indices,
        label_values - 1,
        lengths,
        preprocess_collapse_repeated=preprocess_collapse_repeated,
        ctc_merge_repeated=ctc_merge_repeated,
        ignore_longer_outputs_than_inputs=ignore_longer_outputs_than_inputs,
    )
    return losses, np.roll(gradient, 1, axis=2)
