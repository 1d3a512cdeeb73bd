"""Two products of bits, and what turns the first's sums into the second's bits, as one launch."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bnn import operations as ops
from bnn.expressions import Expression, Operand, X, with_leaves
from bnn.kernels.devices import backend
from bnn.kernels.launch import Launch, Tensor
from bnn.kernels.layout import Layout
from bnn.plan.flow import WHOLE_STORE, Flow, Use, can_join, is_map

# A head's keys and values then fit 48 KiB, and a thread's sums fit its registers.
_MOST_KEYS, _MOST_DEPTH, _MOST_WIDTH = 1024, 256, 128


class _Unfit(Exception):
    """These launches are not attention that the kernel takes."""


def _need(condition: object) -> None:
    if not condition:
        raise _Unfit


def fuse_attention(flow: Flow) -> None:
    for at, launch in list(flow.launches.items()):
        placement = launch.placement
        can = ops.Attention in backend(placement.device).operations
        if can and placement.profile == "XYZ" and placement.kernel != "popcount":
            with suppress(_Unfit):
                _fuse(flow, at, launch)


def _fuse(flow: Flow, at: int, last: Launch) -> None:
    """`last` mixes the values. The `chain` leads from the first product to its source."""
    mixing, chain = _product_of_bits(last), [_writer(flow, last.source, last)]
    while not isinstance(chain[0].launch.operation, ops.MatMul):
        _need(_keeps_order(chain[0].launch) or isinstance(chain[0].launch.operation, ops.Softmax))
        chain.insert(0, _writer(flow, chain[0].launch.source, last))
    first, links = chain[0].launch, [use.launch for use in chain]
    width, masks = last.shape[2] // mixing.groups, _other_inputs(links)
    attention = _attention(links, mixing)
    _need(first.shape == last.source.layout.shape and width <= _MOST_WIDTH)
    _need(mixing.groups == 1 or width % WHOLE_STORE == 0)
    _need(len(masks) < 2 and not any(flow.is_replaced(x, chain[0].at, at) for x in masks))
    keys, values = (_writer(flow, each.inputs[1], last) for each in (first, last))

    for use in (*chain, keys):
        flow.remove(use)
    inputs = [first.source, keys.launch.source, values.launch.source, *masks]
    names = tuple(name for each in links for name in each.layers)
    if len(inputs) + len(last.inputs[2:]) <= backend(last.placement.device).most_inputs:
        flow.remove(values)
        fused = _with_others(last, inputs)
        flow.put(at, replace(fused, operation=attention, layers=(*names, *last.layers)))
        return
    # The stages read more inputs than are left, so they get a launch of their own.
    sums = Tensor.new(last.placement.device, Layout.dense(last.shape, "int16"))
    names += last.layers[:1]
    flow.put(values.at, Launch(attention, last.placement, tuple(inputs), sums, layers=names))
    rest = _with_others(last, [sums])
    flow.put(at, replace(rest, operation=ops.Map(), layers=last.layers[1:]))


def _product_of_bits(launch: Launch) -> ops.MatMul:
    product = launch.operation
    if not isinstance(product, ops.MatMul) or launch.inputs[1].layout.element != "bit":
        raise _Unfit
    return product


def _keeps_order(launch: Launch) -> bool:
    gather = launch.operation
    return is_map(launch) or (isinstance(gather, ops.Gather) and gather.unflattens)


def _writer(flow: Flow, tensor: Tensor, last: Launch) -> Use:
    use = flow.only_writer(tensor)
    if not (use and len(use.launch.writes) == 1 and can_join(use.launch, last)):
        raise _Unfit
    return use


def _other_inputs(links: list[Launch]) -> list[Tensor]:
    """What the stages between the products read. Only constants may meet flattened scores."""
    first, *later = links
    is_flat = (each.shape[:2] == (1, 1) and len(each.inputs) == 1 for each in later)
    _need(all(flat or each.shape == first.shape for flat, each in zip(is_flat, later, strict=True)))
    return [*first.inputs[2:], *(x for each in later for x in each.inputs[1:])]


def _attention(links: list[Launch], mixing: ops.MatMul) -> ops.Attention:
    first, step = links[0], links[-1]
    scores, has_softmax = _product_of_bits(first), isinstance(step.operation, ops.Softmax)
    _need(scores.transpose and not mixing.transpose)
    _need((scores.groups, scores.batches) == (mixing.groups, mixing.batches))
    _need(mixing.depth <= _MOST_KEYS and scores.depth <= _MOST_DEPTH)
    _need(all(each.value for each in links[:-1]) and all(map(_keeps_order, links[1:-1])))
    if has_softmax:
        _need(step.operation == ops.Softmax(False, scores.groups) and not step.stages)
        _need(step.shape == first.shape)

    def by_head(constants: np.ndarray) -> np.ndarray:
        each = constants.reshape(-1, scores.groups, mixing.depth)
        _need((each == each[:1, :, :1]).all())
        return each[0, :, 0]

    threshold = step.comparison(of_floats=True)
    bound, flip = by_head(threshold.bound).astype(np.float32), by_head(threshold.flip)
    _need((bound > (0 if has_softmax else -np.inf)).all())
    return ops.Attention(scores, mixing, _logit(links), has_softmax, bound, flip)


def _logit(links: list[Launch]) -> Expression:
    """All their stages as one expression."""
    stages, channels = [stage for each in links for stage in each.stages], links[0].shape[2]
    term: Any = X if stages else ("multiply", X, np.ones((1, 1), np.float32))

    def own(leaf: Any) -> Any:
        if isinstance(leaf, Operand):
            return term if leaf == X else Operand(ops.Attention.operands)
        return np.reshape(leaf, (-1, channels if np.size(leaf) > 1 else 1))

    for stage in stages:
        if not isinstance(stage, ops.Elementwise):
            raise _Unfit
        term = with_leaves(stage.expression, own)
    return tuple(term)


def _with_others(launch: Launch, inputs: list[Tensor]) -> Launch:
    """A product's launch with these inputs in place of its two operands."""

    def moved(leaf: Any) -> Any:
        is_other = isinstance(leaf, Operand) and leaf != X
        return Operand(leaf.index - 2 + len(inputs)) if is_other else leaf

    stages = tuple(
        ops.Elementwise(with_leaves(x.expression, moved)) if isinstance(x, ops.Elementwise) else x
        for x in launch.stages
    )
    return replace(launch, inputs=(*inputs, *launch.inputs[2:]), stages=stages)
