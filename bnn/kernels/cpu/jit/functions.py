"""Functions of float32 tiles, each within a few units in the last place for any argument."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from bnn.kernels.cpu.jit.compiler import inline
from bnn.kernels.cpu.jit.primitives import convert, multiply_add, polynomial, view, where

_SIGN = -(1 << 31)
_FRACTION_BITS, _EXPONENT_BIAS = 23, 127
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)
_ROOT_OF_HALF = int(np.float32(0.5**0.5).view(np.int32))
# A sum with this has no fraction, so its low bits hold the other term, rounded.
_ROUNDER = 1.5 * 2**_FRACTION_BITS
_ROUNDER_BITS = int(np.float32(_ROUNDER).view(np.int32))
_LN2 = math.log(2)
_LN2_HEAD = round(_LN2 * 512) / 512  # so few digits that its multiples are exact


def _fitted(function: Callable[[float], float], degree: int, end: float) -> Any:
    """A polynomial that is close to the function from 0 to `end`."""
    fit = Chebyshev.interpolate(np.vectorize(function), degree, [0, end])
    return polynomial(list(fit.convert(kind=Polynomial).coef.real))


_exp_series = polynomial([0, *(1 / math.factorial(power) for power in range(1, 8))])
_log_series = polynomial([2 / odd for odd in range(1, 11, 2)])
_erf_below_one = _fitted(lambda square: math.erf(square**0.5) / square**0.5, 6, 1)
_log_erfc_past_one = _fitted(lambda excess: math.log(math.erfc(1 + excess)), 8, 3)


@inline
def _reduced(x: Any) -> tuple[Any, Any]:
    """A whole n and a small f, such that exp(x) = 2**n * (1 + f)."""
    rounded = multiply_add(x, 1 / _LN2, _ROUNDER)
    n = rounded - _ROUNDER
    rest = multiply_add(n, _LN2_HEAD - _LN2, multiply_add(n, -_LN2_HEAD, x))
    return view("int32", rounded) - _ROUNDER_BITS, _exp_series(rest)


@inline
def _power_of_two(n: Any) -> Any:
    return view("float32", n + _EXPONENT_BIAS << _FRACTION_BITS)


@inline
def _magnitude(x: Any, most: float) -> Any:
    size = view("float32", view("int32", x) & ~_SIGN)
    return where(size > most, most, size)


@inline
def _with_sign_of(x: Any, size: Any) -> Any:
    return view("float32", view("int32", size) | view("int32", x) & _SIGN)


@inline
def exp(x: Any) -> Any:
    """Beyond these limits it is 0 or infinite. Two factors reach powers that one float32 can't."""
    n, fraction = _reduced(where(x > 89, 89, where(x < -104, -104, x)))
    return (1 + fraction) * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


@inline
def log(x: Any) -> Any:
    """x is 2**n * m with m near 1, and log(m) is a series in (m - 1) / (m + 1)."""
    is_tiny = x < _SMALLEST_NORMAL
    bits = view("int32", where(is_tiny, x * 2.0**_FRACTION_BITS, x))
    n = bits - _ROOT_OF_HALF >> _FRACTION_BITS
    m = view("float32", bits - (n << _FRACTION_BITS))
    ratio, power = (m - 1) / (m + 1), convert("float32", where(is_tiny, n - _FRACTION_BITS, n))
    usual = multiply_add(power, _LN2, ratio * _log_series(ratio * ratio))
    return where(x < 0, math.nan, where(x < math.inf, where(x > 0, usual, -math.inf), x))


@inline
def tanh(x: Any) -> Any:
    """With e = exp(2x) - 1 it is e / (e + 2), but 1 - 2 / (e + 2) rises steadily to the end."""
    n, fraction = _reduced(2 * _magnitude(x, 10))
    e = multiply_add(_power_of_two(n), fraction, _power_of_two(n) - 1)
    share = where(e > 2, 2, e) / (e + 2)
    return _with_sign_of(x, where(e > 2, 1 - share, share))


@inline
def erf(x: Any) -> Any:
    size = _magnitude(x, 4)
    n, fraction = _reduced(_log_erfc_past_one(size - 1))
    far = 1 - (1 + fraction) * _power_of_two(n)
    return _with_sign_of(x, where(size > 1, far, size * _erf_below_one(size * size)))
