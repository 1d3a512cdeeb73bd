"""What the kernels of this package are written on. A back end supplies each piece, by name.

A kernel is a Python function whose free variables are constants. It sees memory as byte addresses,
and keeps its numbers in small local arrays. Those become registers as long as every index is a
constant, which loops over `unrolled` make sure of. Integers must fit 32 bits, except addresses.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import CellType, FunctionType, ModuleType
from typing import Any

Registers = Any  # a local array of int32, int64 or float32
DeviceFunction = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Primitive:
    """Stands for a back end's `name`, or for what that returns when called with the `settings`."""

    name: str
    settings: tuple[Any, ...] = ()
    _supplied: dict[ModuleType, Any] = field(default_factory=dict, repr=False)

    def __call__(self, *operands: Any) -> Any:
        raise TypeError(f"{self.name} can be called only in a kernel that a back end compiles")

    def supplied_by(self, supplier: ModuleType) -> Any:
        if supplier not in self._supplied:
            found = getattr(supplier, self.name)
            self._supplied[supplier] = found(*self.settings) if self.settings else found
        return self._supplied[supplier]


def linked(function: DeviceFunction, supplier: ModuleType) -> DeviceFunction:
    """A copy of the function that uses the supplier's own version of each primitive."""

    def own(value: Any) -> Any:
        return value.supplied_by(supplier) if isinstance(value, Primitive) else value

    code, names = function.__code__, function.__globals__
    used = {name: own(names[name]) for name in code.co_names if name in names}
    cells = tuple(CellType(own(cell.cell_contents)) for cell in function.__closure__ or ())
    return FunctionType(code, names | used, closure=cells)


def device_function(function: DeviceFunction) -> DeviceFunction:
    """A function that kernels call. It is always inlined."""
    return Primitive("device_function", (function,))


def loader(size: int) -> DeviceFunction:
    """`load(array, at, address)`: one aligned read of 1, 2, 4, 8 or 16 bytes into array[at:]."""
    return Primitive("loader", (size,))


def storer(size: int) -> DeviceFunction:
    """`store(array, at, address)`: the reverse of `loader`."""
    return Primitive("storer", (size,))


def exchanger(team: int) -> DeviceFunction:
    """`exchange(word, distance)` gives the word of the thread whose number is ours XOR `distance`.

    All of a `team` of neighbours call it at once. Only a back end with warps has it.
    """
    return Primitive("exchanger", (team,))


int32, int64, float32 = map(Primitive, ("int32", "int64", "float32"))  # types, and casts to them
registers = Primitive("registers")  # (shape, type)
unrolled = Primitive("unrolled")  # `range(count)`, for a constant count

# Threads. Each of the first three gives x, y and z.
thread_index = Primitive("thread_index")
block_index = Primitive("block_index")
block_size = Primitive("block_size")
# A device may start a kernel while the one before still runs. Others ignore these.
let_next_kernel_start = Primitive("let_next_kernel_start")
await_previous_kernel = Primitive("await_previous_kernel")

# Words
popcount = Primitive("popcount")
dot_bytes = Primitive("dot_bytes")  # (four unsigned bytes, four signed ones, the total so far)
majority = Primitive("majority")  # of each three bits
shift_in_sign = Primitive("shift_in_sign")  # word << 1 | (number < 0)
# Four bytes, each all ones or all zeros: the top bits of the halves of two words.
spread_top_bits = Primitive("spread_top_bits")
as_float, as_word = Primitive("as_float"), Primitive("as_word")
pack_halves, low_half, high_half = map(Primitive, ("pack_halves", "low_half", "high_half"))

# Floats. Each `rounded_` result is rounded by itself, and never merged with the next operation.
fused_multiply_add = Primitive("fused_multiply_add")
rounded_sum = Primitive("rounded_sum")
rounded_difference = Primitive("rounded_difference")
rounded_product = Primitive("rounded_product")
rounded_quotient = Primitive("rounded_quotient")
nearest_whole = Primitive("nearest_whole")  # halves go to even
sqrt, exp, log, tanh, erf = map(Primitive, ("sqrt", "exp", "log", "tanh", "erf"))
reciprocal_root = Primitive("reciprocal_root")  # within two units in the last place

# Indices and addresses
minimum, maximum = Primitive("minimum"), Primitive("maximum")
divide = Primitive("divide")  # `divmod`, for numbers that aren't negative
advance = Primitive("advance")  # (address, offset). A constant is better added with `+`.
prefetch = Primitive("prefetch")
