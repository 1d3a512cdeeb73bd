"""Two products of bits, and what turns the first's sums into the second's bits, as one launch."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bnn import operations as ops
from bnn.expressions import Expression, Operand, X, with_leaves
from bnn.kernels.devices import backend
from bnn.kernels.launch import Launch, Tensor
from bnn.plan.flow import WHOLE_STORE, Flow, can_join

# A head's keys and values then fit 48 KiB, and a thread's sums fit its registers.
_MOST_KEYS, _MOST_DEPTH, _MOST_WIDTH = 1024, 256, 128


class _Unfit(Exception):
    """These launches are not attention that the kernel takes."""


def fuse_attention(flow: Flow) -> None:
    for at, launch in list(flow.launches.items()):
        placement = launch.placement
        can = ops.Attention in backend(placement.device).operations
        if can and placement.profile == "XYZ" and placement.kernel != "popcount":
            with suppress(_Unfit):
                _fuse(flow, at, launch)


def _need(condition: object) -> None:
    if not condition:
        raise _Unfit


def _fuse(flow: Flow, at: int, last: Launch) -> None:
    mixing, numbers = _product_of_bits(last), {}

    def writer(tensor: Tensor) -> Launch:
        use = flow.only_writer(tensor)
        _need(use and len(use.launch.writes) == 1 and can_join(use.launch, last))
        assert use
        numbers[use.launch] = use.at
        return use.launch

    step = first = writer(last.source)
    if has_softmax := step.operation == ops.Softmax(False, mixing.groups):
        _need(not step.stages and step.source.layout.element != "bit")
        first = writer(step.source)
    scores = _product_of_bits(first)
    keys, values = (writer(each.inputs[1]).source for each in (first, last))
    width, extras = last.shape[2] // mixing.groups, (*last.inputs[2:], *first.inputs[2:])
    _need(scores.transpose and not mixing.transpose)
    _need((scores.groups, scores.batches) == (mixing.groups, mixing.batches))
    _need(mixing.depth <= _MOST_KEYS and scores.depth <= _MOST_DEPTH and width <= _MOST_WIDTH)
    _need(mixing.groups == 1 or width % WHOLE_STORE == 0)
    _need(ops.Attention.operands + len(extras) <= backend(last.placement.device).most_inputs)
    _need(not any(flow.is_replaced(x, numbers[first], at) for x in first.inputs[2:]))

    threshold = step.comparison(of_floats=True)
    bound, flip = (_by_head(x, scores.groups) for x in (threshold.bound, threshold.flip))
    _need((bound > (0 if has_softmax else -np.inf)).all())
    logit = _logit(first, scores.groups)
    attention = ops.Attention(scores, mixing, logit, has_softmax, bound.astype(np.float32), flip)
    stages = tuple(
        ops.Elementwise(with_leaves(x.expression, _one_later))
        if isinstance(x, ops.Elementwise)
        else x
        for x in last.stages
    )
    for launch, number in numbers.items():
        del flow.launches[number]
        flow.forget(launch.writes[0].buffer)
    layers = (*first.layers, *step.layers * has_softmax, *last.layers)
    inputs = (first.source, keys, values, *extras)
    flow.put(at, replace(last, operation=attention, inputs=inputs, stages=stages, layers=layers))


def _product_of_bits(launch: Launch) -> ops.MatMul:
    product = launch.operation
    if not isinstance(product, ops.MatMul) or launch.inputs[1].layout.element != "bit":
        raise _Unfit
    return product


def _by_head(constants: Any, heads: int) -> np.ndarray:
    """A constant for each channel as one for each head, which a thread can keep in a register."""
    rows = (
        np.reshape(constants, (heads, -1))
        if np.size(constants) > 1
        else np.full((heads, 1), constants)
    )
    _need((rows == rows[:, :1]).all())
    return rows[:, 0]


def _one_later(leaf: Any) -> Any:
    """A product's other inputs follow two operands, and attention's follow three."""
    return Operand(leaf.index + 1) if isinstance(leaf, Operand) and leaf != X else leaf


def _logit(product: Launch, heads: int) -> Expression:
    """The product's stages as one expression."""
    term: Any = X if product.stages else ("multiply", X, np.ones(heads, np.float32))

    def own(leaf: Any) -> Any:
        if isinstance(leaf, Operand):
            return term if leaf == X else _one_later(leaf)
        return _by_head(leaf, heads)

    for stage in product.stages:
        if not isinstance(stage, ops.Elementwise):
            raise _Unfit
        term = with_leaves(stage.expression, own)
    return tuple(term)
