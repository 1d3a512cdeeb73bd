"""`gpu.primitives` in OpenCL C 1.2. The macros that `PRELUDE` tests are set in `compiler`."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bnn.kernels.gpu.primitives import DeviceFunction, linked
from bnn.kernels.opencl.code import (
    ADDRESS,
    FLOAT,
    INT,
    PAIR,
    Array,
    Code,
    UntranslatableError,
    Value,
    common_kind,
    element,
    text,
    wrapped,
)

PRELUDE = r"""
#pragma OPENCL FP_CONTRACT OFF
#define INLINE static inline __attribute__((always_inline))
typedef __global uchar *address;

#ifdef HAS_PTX
INLINE int majority(int a, int b, int c) {
  __asm__("lop3.b32 %0, %1, %2, %3, 0xE8;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  return a;
}
INLINE int dot_bytes(int a, int b, int total) {
  __asm__("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(total) : "r"(a), "r"(b), "r"(total));
  return total;
}
INLINE float rounded_product(float a, float b) {
  __asm__("mul.rn.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}
#else
INLINE int majority(int a, int b, int c) { return (a & b) | (c & (a | b)); }
INLINE int dot_bytes(int a, int b, int total) {
  int4 products = convert_int4(as_uchar4(a)) * convert_int4(as_char4(b));
  return total + products.x + products.y + products.z + products.w;
}
INLINE float rounded_product(float a, float b) { return a * b; }
#endif

#ifdef HAS_FMA
#define multiply_add fma
#else
#define multiply_add(a, b, c) ((a) * (b) + (c))  // `fma` would be emulated, and slowly
#endif

// The device's own results may be 3 units in the last place off. `fma` finds what they miss by.
#ifdef HAS_EXACT_DIVISION
INLINE float rounded_quotient(float a, float b) { return a / b; }
INLINE float rounded_root(float a) { return sqrt(a); }
#else
INLINE float corrected(float guess, float error) {
  return isfinite(error) && error != 0.0f ? guess + error : guess;
}
INLINE float rounded_quotient(float a, float b) {
  float q = a / b;
  for (int turn = 0; turn < 2; turn++) q = corrected(q, fma(-q, b, a) / b);
  return q;
}
INLINE float rounded_root(float a) {
  float r = sqrt(a);
  for (int turn = 0; turn < 2; turn++) r = corrected(r, fma(-r, r, a) / (r + r));
  return r;
}
#endif

// "Above zero" is "at least the smallest subnormal", which some devices would take for zero.
#ifdef HAS_SUBNORMALS
#define COMPARE(a, relation, b) ((a) relation (b))
#else
INLINE int rank(float x) { return as_int(x) < 0 ? -(as_int(x) & INT_MAX) : as_int(x); }
#define COMPARE(a, relation, b) \
  ((as_int(a) | as_int(b)) & 0x7F800000 ? (a) relation (b) : rank(a) relation rank(b))
#endif

// Knuth's two-sum finds exactly what an addition rounds away.
INLINE float2 pair_sum(float2 a, float2 b) {
  float sum = a.x + b.x, of_b = sum - a.x;
  return (float2)(sum, a.y + b.y + ((a.x - (sum - of_b)) + (b.x - of_b)));
}
INLINE float pair_total(float2 a) { return isfinite(a.y) ? a.x + a.y : a.x; }

// Every device can load and store halves, even if it can't compute with them.
INLINE float from_half(ushort bits) { return vload_half(0, (const half *)&bits); }
INLINE uint to_half(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (half *)&bits);
  return bits;
}
"""
_MEMORY_TYPES = {1: "uchar", 2: "ushort", 4: "int", 8: "int2", 16: "int4"}


@dataclass(frozen=True)
class Builtin:
    """`emit(code, *operands)` writes a call, and returns its result. A cast has a `kind`."""

    emit: Callable[..., Any]
    kind: str = ""


class Rolled(NamedTuple):
    """A range that stays a loop."""

    start: Any
    stop: Any
    step: Any = 1


def device_function(function: DeviceFunction) -> DeviceFunction:
    return linked(function, sys.modules[__name__])


def _formula(template: str, result: str, *kinds: str) -> Builtin:
    def emit(code: Code, *operands: Any) -> Value:
        texts = (text(operand, kind) for operand, kind in zip(operands, kinds, strict=True))
        return Value(template.format(*texts), result)

    return Builtin(emit)


def _cast(kind: str, of_constant: Callable[[Any], Any]) -> Builtin:
    def emit(code: Code, number: Any) -> Any:
        return Value(text(number, kind), kind) if isinstance(number, Value) else of_constant(number)

    return Builtin(emit, kind)


def _extreme(choose: Callable[..., Any]) -> Builtin:
    def emit(code: Code, a: Any, b: Any) -> Any:
        if not (isinstance(a, Value) or isinstance(b, Value)):
            return choose(a, b)
        kind, prefix = (INT, "") if common_kind(a, b) == INT else (FLOAT, "f")
        return Value(f"{prefix}{choose.__name__}({text(a, kind)}, {text(b, kind)})", kind)

    return Builtin(emit)


def _registers(code: Code, shape: Any, cast: Any) -> Array:
    return code.array(
        shape if isinstance(shape, tuple) else (shape,), FOR_PYTHONS.get(cast, cast).kind
    )


def _range(code: Code, *numbers: Any) -> range | Rolled:
    if not any(isinstance(number, Value) for number in numbers) and len(range(*numbers)) < 2:
        return range(*numbers)
    rolled = Rolled(*numbers) if numbers[1:] else Rolled(0, *numbers)
    if not isinstance(rolled.step, Value) and rolled.step < 0:
        raise UntranslatableError("a range must count upwards")
    return rolled


def _divide(code: Code, number: Any, divisor: Any) -> tuple[Any, ...]:
    if not (isinstance(number, Value) or isinstance(divisor, Value)):
        return divmod(number, divisor)
    a, b = text(code.named(number, "t"), INT), text(divisor, INT)
    return tuple(Value(f"((int)((uint){a} {symbol} (uint){b}))", INT) for symbol in "/%")


def _each_axis(function: str) -> Builtin:
    return Builtin(lambda code: tuple(Value(f"((int){function}({n}))", INT) for n in range(3)))


def _word_places(array: Array, at: int, size: int) -> list[str]:
    return [element(array, at + index) for index in range(max(1, size // 4))]


def loader(size: int) -> Builtin:
    kind = _MEMORY_TYPES[size]

    def emit(code: Code, array: Array, at: int, address: Value) -> None:
        loaded = code.computed(f"*(__global {kind} *){text(address, ADDRESS)}", kind).text
        for index, place in enumerate(_word_places(array, at, size)):
            word = f"{loaded}.s{index}" if size > 4 else f"(int){loaded}"
            code.lines.append(f"{place} = as_{array.kind}({word});")

    return Builtin(emit)


def storer(size: int) -> Builtin:
    kind = _MEMORY_TYPES[size]

    def emit(code: Code, array: Array, at: int, address: Value) -> None:
        words = ", ".join(f"as_int({place})" for place in _word_places(array, at, size))
        code.lines.append(f"*(__global {kind} *){text(address, ADDRESS)} = ({kind})({words});")

    return Builtin(emit)


int32 = int64 = _cast(INT, lambda number: wrapped(int(number)))
float32 = _cast(FLOAT, np.float32)
registers = Builtin(_registers)
unrolled = Builtin(lambda code, count: range(count))

thread_index = _each_axis("get_local_id")
block_index = _each_axis("get_group_id")
block_size = _each_axis("get_local_size")
let_next_kernel_start = await_previous_kernel = Builtin(lambda code: None)

popcount = _formula("popcount({})", INT, INT)
dot_bytes = _formula("dot_bytes({}, {}, {})", INT, INT, INT, INT)
majority = _formula("majority({}, {}, {})", INT, INT, INT, INT)
shift_in_sign = _formula("((int)((uint){} << 1 | (uint){} >> 31))", INT, INT, INT)
as_float, as_word = _formula("as_float({})", FLOAT, INT), _formula("as_int({})", INT, FLOAT)
pack_halves = _formula("((int)(to_half({}) | to_half({}) << 16))", INT, FLOAT, FLOAT)
low_half, high_half = (_formula(f"from_half((ushort)({{}} >> {n}))", FLOAT, INT) for n in (0, 16))

fused_multiply_add = _formula("multiply_add({}, {}, {})", FLOAT, FLOAT, FLOAT, FLOAT)
rounded_sum = _formula("({} + {})", FLOAT, FLOAT, FLOAT)
rounded_difference = _formula("({} - {})", FLOAT, FLOAT, FLOAT)
rounded_product = _formula("rounded_product({}, {})", FLOAT, FLOAT, FLOAT)
rounded_quotient = _formula("rounded_quotient({}, {})", FLOAT, FLOAT, FLOAT)
reciprocal_root = _formula("rsqrt({})", FLOAT, FLOAT)
pair_sum = _formula("pair_sum({}, {})", PAIR, PAIR, PAIR)
nearest_whole, sqrt, exp, log, tanh, erf = (
    _formula(f"{name}({{}})", FLOAT, FLOAT)
    for name in ("rint", "rounded_root", "exp", "log", "tanh", "erf")
)

minimum, maximum = _extreme(min), _extreme(max)
divide = Builtin(_divide)
advance = _formula("({} + (uint){})", ADDRESS, ADDRESS, INT)

# What kernels may use of Python's and NumPy's own.
FOR_PYTHONS: dict[Any, Builtin] = {
    range: Builtin(_range),
    min: minimum,
    max: maximum,
    math.exp: exp,
    math.log: log,
    np.float64: _cast(PAIR, float),
}
