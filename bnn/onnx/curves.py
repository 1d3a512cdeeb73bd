"""ONNX's functions of one input, spelled in the layers that there are.

A spelling is a tuple of a layer's type and its arguments: X, spellings, or constants.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bnn.expressions import Expression, X
from bnn.onnx.graph import Node

_MOST_FACTORS = 64  # of a power that is computed by multiplying
_ABS = "prelu", X, -1
_SOFTPLUS = "add", ("relu", X), ("log", ("add", ("exp", ("multiply", _ABS, -1)), 1))


def _hard_sigmoid(alpha: float, beta: float) -> Expression:
    return "clip", ("add", ("multiply", X, alpha), beta), 0, 1


def _elu(alpha: float, width: float = 1) -> Expression:
    decay = "exp", ("divide", ("clip", X, -np.inf, 0), width)
    return "add", ("relu", X), ("multiply", ("subtract", decay, 1), alpha)


def _gelu(node: Node) -> Expression:
    gate: Expression = "erf", ("divide", X, math.sqrt(2))
    if node.get("approximate") == "tanh":
        cubic = "add", X, ("multiply", _whole_power(3), 0.044715)
        gate = "tanh", ("multiply", cubic, math.sqrt(2 / math.pi))
    return "multiply", X, ("divide", ("add", gate, 1), 2)


RISING: dict[str, Callable[[Node], Expression | None]] = {
    **dict.fromkeys(("Tanh", "Sigmoid", "Erf", "Exp"), lambda node: (node.op.lower(), X)),
    "HardSigmoid": lambda node: _hard_sigmoid(node.get("alpha", 0.2), node.get("beta", 0.5)),
    "Softsign": lambda _: ("divide", X, ("add", _ABS, 1)),
    "Softplus": lambda _: _SOFTPLUS,
    "Elu": lambda node: _elu(node.get("alpha", 1)),
    "Celu": lambda node: _elu(node.get("alpha", 1), node.get("alpha", 1)),
    "Selu": lambda node: (
        "multiply",
        _elu(node.get("alpha", 1.6732632)),
        node.get("gamma", 1.050701),
    ),
    "Atan": lambda _: None,
}
# Sqrt and Log are among those that no thresholds absorb, as they are NaN for half of all inputs.
CURVES: dict[str, Callable[[Node], Expression | None]] = {
    **RISING,
    **dict.fromkeys(("Sqrt", "Log"), lambda node: (node.op.lower(), X)),
    "Reciprocal": lambda _: ("divide", 1, X),
    "HardSwish": lambda _: ("multiply", X, _hard_sigmoid(1 / 6, 0.5)),
    "Swish": lambda node: ("multiply", X, ("sigmoid", ("multiply", X, node.get("alpha", 1)))),
    "Mish": lambda _: ("multiply", X, ("tanh", _SOFTPLUS)),
    "Gelu": _gelu,
}


def spelled(node: Node, inputs: list[Any]) -> Expression | None:
    """In `inputs`, None marks the place of the computed operand."""
    match node.op, inputs:
        case "Div", [constant, None]:
            return "divide", constant, X
        case "Pow", [None, exponent]:
            return _power(exponent)
        case "Pow", [base, None] if (base > 0).all():
            return "exp", ("multiply", X, np.log(base.astype(np.float64)))
    return CURVES[node.op](node) if node.op in CURVES else None


def _power(exponents: np.ndarray) -> Expression | None:
    exponent = float(exponents.flat[0])
    if (exponents == exponent).all() and abs(exponent) <= _MOST_FACTORS:
        if exponent == 0:
            return "clip", X, 1, 1
        if exponent.is_integer() or abs(exponent) == 0.5:
            power = _whole_power(int(abs(exponent))) if exponent.is_integer() else ("sqrt", X)
            return power if exponent > 0 else ("divide", 1, power)
    # A negative number has whole powers, but no logarithm.
    return ("exp", ("multiply", ("log", X), exponents)) if (exponents % 1).all() else None


def _whole_power(count: int) -> Expression:
    if count == 1:
        return "multiply", X, 1
    return "multiply", _whole_power(count // 2), _whole_power(count - count // 2)
