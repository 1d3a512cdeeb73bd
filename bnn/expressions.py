"""Float32 arithmetic on each element, as data that any back end can compile.

An expression is a tuple of a primitive's name and its arguments, such as
`("add", ("multiply", X, scale), shift)`. An array or a number is a constant for each channel. Every
primitive rounds its result, so two are never merged into a fused multiply-add.

The primitives of two arguments are add, subtract, multiply, divide, maximum, minimum, prelu and
bit. prelu(x, slope) is x if x > 0, else x * slope. bit(x, k) is bit k of the whole number x. Those
of one are sqrt and round, and the approximations exp, log, tanh and erf, which may differ between
devices.
"""

import linecache
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Operand:
    """The same element of one of the inputs."""

    index: int


@dataclass(frozen=True)
class Row:
    """A constant for each channel, by its number in a table."""

    index: int


X = Operand(0)
Expression = tuple[Any, ...]


def fold(term: Any, leaf: Callable[[Any], Any], apply: Callable[..., Any]) -> Any:
    """Work from the leaves up, calling `apply(name, *arguments)` for each primitive."""
    if not isinstance(term, tuple):
        return leaf(term)
    return apply(term[0], *(fold(argument, leaf, apply) for argument in term[1:]))


def chained(primitive: str, terms: Iterable[Any]) -> Expression:
    """The terms combined from left to right. A lone term must be an expression itself."""
    return tuple(reduce(lambda total, term: (primitive, total, term), terms))


def with_leaves(expression: Expression, leaf: Callable[[Any], Any]) -> Expression:
    return tuple(fold(expression, leaf, lambda *parts: parts))


def without_ones(expression: Expression) -> Expression:
    """The same, less the inner products with 1. A layer that only shifts has those."""

    def kept(name: str, *arguments: Any) -> Any:
        factor = arguments[-1]
        is_one = name == "multiply" and isinstance(factor, np.ndarray) and (factor == 1).all()
        return arguments[0] if is_one else (name, *arguments)

    return expression[0], *(fold(term, lambda leaf: leaf, kept) for term in expression[1:])


def tabulated(expression: Expression, channels: int) -> tuple[Expression, np.ndarray]:
    """The expression with a `Row` for each constant, and those rows. One kernel serves any rows."""
    rows: list[np.ndarray] = []

    def numbered(leaf: Any) -> Any:
        if isinstance(leaf, Operand):
            return leaf
        rows.append(np.broadcast_to(leaf, channels))
        return Row(len(rows) - 1)

    return with_leaves(expression, numbered), np.array(rows, np.float32).reshape(-1, channels)


def other_input(expression: Expression) -> int:
    """The input that it reads besides X, or 0. A kernel's stage reads at most one."""
    return int(fold(expression, _operand_index, lambda _, *indices: max(indices)))


def _operand_index(leaf: Any) -> int:
    return leaf.index if isinstance(leaf, Operand) else 0


def as_function(
    expression: Expression, primitives: Mapping[str, Any], row: str = "rows[{}]"
) -> Callable[..., Any]:
    """A tabulated expression as `function(x, other, rows, at)`, for a back end to compile.

    `row` spells how a constant is found in `rows`, from its number and perhaps from `at`.
    """

    def name(leaf: Operand | Row) -> str:
        return row.format(leaf.index) if isinstance(leaf, Row) else "other" if leaf.index else "x"

    body = fold(expression, name, lambda primitive, *parts: f"{primitive}({', '.join(parts)})")
    source, file = f"lambda x, other, rows, at: {body}", f"<expression {body}>"
    linecache.cache[file] = len(source), None, [source], file  # OpenCL translates from the source
    function: Callable[..., Any] = eval(compile(source, file, "eval"), dict(primitives))
    return function
