"""Elementwise arithmetic that has not been made into layers yet.

A formula evaluates the source's own float32 operations, in their order, on [rows, channels].
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from bnn.expressions import Expression, with_leaves
from bnn.onnx.graph import Node

Kind = Literal["affine", "prelu", "clip", "curve", "stairs"]
Apply = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Operation:
    """`apply` takes the result so far, and the formula's own argument.

    `parameters` are an affine's scale and shift, a PReLU's slope, or a clip's limits.
    A curve, such as Tanh, becomes the layers of its `spelling`. Stairs, such as Sign, give levels.
    """

    node: Node
    kind: Kind
    apply: Apply
    parameters: tuple[np.ndarray, ...] = ()
    monotone: bool = True
    spelling: Expression | None = None


@np.errstate(over="ignore")
def affine(node: Node, scale: np.ndarray | float = 1, shift: np.ndarray | float = 0) -> Operation:
    factor, offset = np.asarray(scale, np.float32), np.asarray(shift, np.float32)
    return Operation(node, "affine", lambda y, _: y * factor + offset, (factor, offset))


@dataclass(frozen=True, eq=False)
class Formula:
    """A chain of operations. It is discrete if one of them is stairs.

    A discrete formula that is not monotone changes only where one of its monotone `parts` does.

    A masked assignment, such as x[x > 0] = 1, leaves some inputs to a continuous formula in
    `unassigned`. It has levels only if later assignments cover those inputs too.
    """

    operations: tuple[Operation, ...] = ()
    parts: tuple["Formula", ...] = ()
    unassigned: tuple["Formula", ...] = ()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = x
        with np.errstate(all="ignore"):
            for operation in self.operations:
                y = operation.apply(y, x)
        return y

    def has(self, *kinds: Kind) -> bool:
        return any(operation.kind in kinds for operation in self.operations)

    @property
    def discrete(self) -> bool:
        return self.has("stairs")

    @property
    def monotone(self) -> bool:
        return all(operation.monotone for operation in self.operations)

    @property
    def monotone_parts(self) -> tuple["Formula", ...]:
        return self.parts or (self,)

    def then(self, operation: Operation, *others: "Formula") -> "Formula":
        """This formula and one more operation, which may be any mix of it and other formulas."""
        operations = (*self.operations, operation)
        if not self.discrete or (operation.monotone and not others):
            return replace(self, operations=operations)
        mixed = (self, *others)
        parts = [part for each in mixed if each.discrete for part in each.monotone_parts]
        rest = [x for each in mixed for x in (each.unassigned if each.discrete else (each,))]
        return Formula(operations, tuple(dict.fromkeys(parts)), tuple(dict.fromkeys(rest)))

    def tiled(self, channels: int, copies: int) -> "Formula":
        """The formula for a flattened value, whose channels repeat."""

        def repeated(constant: Any) -> Any:
            return np.tile(constant, copies) if np.size(constant) > 1 else constant

        def tile(operation: Operation) -> Operation:
            def apply(y: np.ndarray, x: np.ndarray) -> np.ndarray:
                result = operation.apply(y.reshape(-1, channels), x.reshape(-1, channels))
                return result.reshape(y.shape)

            parameters = tuple(map(repeated, operation.parameters))
            spelling = operation.spelling and with_leaves(operation.spelling, repeated)
            return replace(operation, apply=apply, parameters=parameters, spelling=spelling)

        parts, unassigned = (
            tuple(formula.tiled(channels, copies) for formula in group)
            for group in (self.parts, self.unassigned)
        )
        return Formula(tuple(map(tile, self.operations)), parts, unassigned)
