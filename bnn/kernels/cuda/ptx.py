"""`gpu.primitives` for CUDA, and more for the tensor cores. All inline PTX and LLVM is here."""

import copy
import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import product
from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.compiler import compile_cuda
from numba.cuda.extending import intrinsic

from bnn.kernels.cuda.closures import Closure
from bnn.kernels.gpu.primitives import DeviceFunction, linked

_TYPES = {"r": types.int32, "l": types.int64, "f": types.float32}
_I32 = ir.IntType(32)
_GLOBAL, _SHARED = 1, 3  # LLVM's address spaces
_ANY_TARGET = (7, 5)  # a device function stays LLVM IR until it is inlined
_KEPT_FUNCTIONS = 512

int32, int64, float32 = types.int32, types.int64, types.float32


def device_function(function: DeviceFunction) -> DeviceFunction:
    """`cuda.jit(device=True, forceinline=True)`, which would ask a real GPU what it is."""

    @cache
    def compiled(kinds: tuple[Any, ...]) -> Any:
        # A network's kernels have many parts in common, and each is compiled once.
        return _compiled(Closure(function), kinds)

    @intrinsic
    def call(typing: Any, *given: Any) -> Any:
        # One type for all integers means one compilation; LLVM narrows them again.
        kinds = tuple(types.int64 if isinstance(kind, types.Integer) else kind for kind in given)
        callee = compiled(kinds)

        def lower(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            context.add_linking_libs([callee.library])
            arguments = [builder.extract_value(packed[0], index) for index in range(len(kinds))]
            return context.call_internal(builder, callee.fndesc, callee.signature, arguments)

        return callee.signature.return_type(types.StarArgTuple.from_types(kinds)), lower

    call.closure_of = function
    return call


@lru_cache(_KEPT_FUNCTIONS)
def _compiled(closure: Closure, kinds: tuple[Any, ...]) -> Any:
    own = linked(closure.function, sys.modules[__name__])
    return compile_cuda(own, None, kinds, forceinline=True, cc=_ANY_TARGET)


def _primitive(result: Any, emit: Callable[..., Any]) -> DeviceFunction:
    """Wrap `emit(builder, *operands)`. It gets integers as int64, and arrays as pointers."""

    @intrinsic
    def primitive(typing: Any, *kinds: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            operands = []
            for index, kind in enumerate(signature.args[0]):
                operand = builder.extract_value(packed[0], index)
                if isinstance(kind, types.Array):
                    operand = context.make_array(kind)(context, builder, operand).data
                else:
                    wide = types.float32 if isinstance(kind, types.Float) else types.int64
                    operand = context.cast(builder, operand, kind, wide)
                operands.append(operand)
            value = emit(builder, *operands)
            return context.get_dummy_value() if result is types.void else value

        return result(types.StarArgTuple.from_types(kinds)), lower

    return primitive


def _assemble(
    builder: Any, text: str, result: Any, constraints: Sequence[str], operands: Sequence[Any]
) -> Any:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    effects = "~{memory}" in constraints
    return builder.call(ir.InlineAsm(kind, text, ",".join(constraints), effects), operands)


def _listed(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def _update(
    builder: Any, text: str, slots: Sequence[Any], reads: bool, codes: str, operands: Sequence[Any]
) -> None:
    """Run `text`, which writes its first operands, the `slots`, and perhaps `reads` them too."""
    kind = slots[0].type.pointee
    earlier = [builder.load(slot) for slot in slots] if reads else []
    outputs = ["=r" if kind == _I32 else "=f"] * len(slots)
    constraints = [*outputs, *codes, *map(str, range(len(earlier))), "~{memory}"]
    result = ir.LiteralStructType([kind] * len(slots))
    written = _assemble(builder, text, result, constraints, [*operands, *earlier])
    for index, slot in enumerate(slots):
        builder.store(builder.extract_value(written, index), slot)


def _instruction(text: str, returns: str = "", takes: str = "") -> DeviceFunction:
    """Operands are r (32 bits), l (64 bits) or f. With no result, it orders memory accesses."""

    def emit(builder: Any, *given: Any) -> Any:
        pairs = zip(given, takes, strict=True)
        operands = [builder.trunc(x, _I32) if code == "r" else x for x, code in pairs]
        if not returns:
            return _assemble(builder, text, ir.VoidType(), [*takes, "~{memory}"], operands)
        result = ir.FloatType() if returns == "f" else ir.IntType(_TYPES[returns].bitwidth)
        return _assemble(builder, text, result, [f"={returns}", *takes], operands)

    return _primitive(_TYPES.get(returns, types.void), emit)


@intrinsic
def registers(typing: Any, shape: Any, kind: Any) -> Any:
    """`cuda.local.array`, which Numba knows only by that name."""
    sizes = list(shape) if isinstance(shape, types.BaseTuple) else [shape]
    if not all(isinstance(size, types.IntegerLiteral) for size in sizes):
        return None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_function(cuda.local.array, signature)(builder, arguments)

    return types.Array(kind.dtype, len(sizes), "C")(shape, kind), lower


@intrinsic
def unrolled(typing: Any, count: Any) -> Any:
    """`range(count)` for a constant count, marked for LLVM to unroll completely.

    The compiler for Blackwell may leave a loop rolled if its body ends with another such loop.
    """

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        module, plain_branch = builder.module, builder.branch
        hint = module.add_metadata(["llvm.loop.unroll.full"])
        mark = ir.MDValue(module, [], name=str(len(module.metadata)))
        mark.operands = (copy.copy(mark), hint)  # a loop's metadata starts with itself
        statements = set(builder.function.blocks)
        headers: list[Any] = []

        def branch(target: Any) -> Any:
            # Numba's next jump between statements enters the loop; later ones there repeat it.
            jump = plain_branch(target)
            if target in headers:
                jump.set_metadata("llvm.loop", mark)
            elif not headers and target in statements:
                headers.append(target)
            return jump

        builder.branch = branch
        return context.get_function(range, signature)(builder, arguments)

    return types.range_state64_type(types.int64), lower


# For cards below a compute capability: an instruction that they lack, and what replaces it.
_SUBSTITUTES = [
    ((9, 0), r"griddepcontrol\.\w+;", ""),
    (
        (8, 6),
        r"min\.xorsign\.abs\.f32 x, (\S+), 0f7F7FE000;",
        r"min.f32 x, \1, 0f7F7FE000; max.f32 x, x, 0fFF7FE000;",
    ),
    (
        (6, 1),
        r"dp4a\.u32\.s32 (\S+), (\S+), (\S+), (\S+);",
        r"{.reg .b32 a, b, sum; mov.b32 sum, \4;"
        + "".join(
            rf" bfe.u32 a, \2, {bit}, 8; bfe.s32 b, \3, {bit}, 8; mad.lo.s32 sum, a, b, sum;"
            for bit in range(0, 32, 8)
        )
        + r" mov.b32 \1, sum;}",
    ),
]


def retargeted(text: str, capability: tuple[int, int]) -> str:
    """A kernel's PTX, without the instructions that this card lacks."""
    for first, instruction, substitute in _SUBSTITUTES:
        if capability < first:
            text = re.sub(instruction, substitute, text)
    return text


# Threads


@device_function
def thread_index() -> tuple[int, int, int]:
    return cuda.threadIdx.x, cuda.threadIdx.y, cuda.threadIdx.z


@device_function
def block_index() -> tuple[int, int, int]:
    return cuda.blockIdx.x, cuda.blockIdx.y, cuda.blockIdx.z


@device_function
def block_size() -> tuple[int, int, int]:
    return cuda.blockDim.x, cuda.blockDim.y, cuda.blockDim.z


@device_function
def grid_size() -> tuple[int, int, int]:
    return cuda.gridDim.x, cuda.gridDim.y, cuda.gridDim.z


_lane = _instruction("mov.u32 $0, %laneid;", "r")


@cache
def exchanger(team: int) -> DeviceFunction:
    first_members = (1 << team) - 1

    @device_function
    def exchange(word: int, distance: int) -> int:
        members = first_members << (_lane() & 31 & -team)
        return int32(cuda.shfl_xor_sync(int32(members), int32(word), int32(distance)))

    return exchange


sync_block = _instruction("bar.sync 0;")
sync_warp = _instruction("bar.warp.sync 0xffffffff;")


@device_function
def from_lane(word: int, lane: int) -> int:
    """That lane's word. The whole warp calls it at once."""
    return int32(cuda.shfl_sync(int32(-1), int32(word), int32(lane)))


# On Hopper a kernel may start while the one before still runs, and prepare until it needs that
# kernel's results.
let_next_kernel_start = _instruction("griddepcontrol.launch_dependents;")
await_previous_kernel = _instruction("griddepcontrol.wait;")


# Arithmetic

popcount = _instruction("popc.b32 $0, $1;", "r", "r")
dot_bytes = _instruction("dp4a.u32.s32 $0, $1, $2, $3;", "r", "rrr")
majority = _instruction("lop3.b32 $0, $1, $2, $3, 0xE8;", "r", "rrr")
shift_in_sign = _instruction("shf.l.wrap.b32 $0, $2, $1, 1;", "r", "rr")
spread_top_bits = _instruction("prmt.b32 $0, $1, $2, 0xFDB9;", "r", "rr")
fused_multiply_add = _instruction("fma.rn.f32 $0, $1, $2, $3;", "f", "fff")
# With an explicit rounding mode, the assembler never merges two of these into one.
rounded_product = _instruction("mul.rn.f32 $0, $1, $2;", "f", "ff")
rounded_sum = _instruction("add.rn.f32 $0, $1, $2;", "f", "ff")
rounded_difference = _instruction("sub.rn.f32 $0, $1, $2;", "f", "ff")
rounded_quotient = _instruction("div.rn.f32 $0, $1, $2;", "f", "ff")
sqrt = _instruction("sqrt.rn.f32 $0, $1;", "f", "f")
nearest_whole = _instruction("cvt.rni.f32.f32 $0, $1;", "f", "f")
reciprocal_root = _instruction("rsqrt.approx.f32 $0, $1;", "f", "f")
quick_power_of_two = _instruction("ex2.approx.ftz.f32 $0, $1;", "f", "f")  # good to 22 bits
exp, log = device_function(lambda x: math.exp(x)), device_function(lambda x: math.log(x))
tanh, erf = device_function(lambda x: math.tanh(x)), device_function(lambda x: math.erf(x))
# What `cvt.rna.satfinite.tf32` gives, as a word, in fewer instructions.
nearest_tf32 = _instruction(
    "{.reg .f32 x; min.xorsign.abs.f32 x, $1, 0f7F7FE000;"
    " mov.b32 $0, x; add.s32 $0, $0, 0x1000; and.b32 $0, $0, 0xFFFFE000;}",
    "r",
    "f",
)
pack_halves = _instruction(
    "{.reg .b16 a, b; cvt.rn.f16.f32 a, $1; cvt.rn.f16.f32 b, $2; mov.b32 $0, {a, b};}", "r", "ff"
)
low_half = _instruction("{.reg .b16 a, b; mov.b32 {a, b}, $1; cvt.f32.f16 $0, a;}", "f", "r")
high_half = _instruction("{.reg .b16 a, b; mov.b32 {a, b}, $1; cvt.f32.f16 $0, b;}", "f", "r")
as_float = _primitive(float32, lambda ir_, word: ir_.bitcast(ir_.trunc(word, _I32), ir.FloatType()))
as_word = _primitive(int32, lambda builder, number: builder.bitcast(number, _I32))


# Indices. Numba computes in 64 bits, which a GPU does in two halves. These look only at the low
# half of an index, so the compiler drops the high half of all that leads up to them.


def _narrow(operation: Callable[..., Any]) -> DeviceFunction:
    return _primitive(
        int32, lambda builder, *pair: operation(builder, *(builder.trunc(x, _I32) for x in pair))
    )


minimum = _narrow(lambda builder, a, b: builder.select(builder.icmp_signed("<", a, b), a, b))
maximum = _narrow(lambda builder, a, b: builder.select(builder.icmp_signed(">", a, b), a, b))
_quotient = _narrow(ir.IRBuilder.udiv)
_remainder = _narrow(ir.IRBuilder.urem)


@device_function
def divide(number: int, divisor: int) -> tuple[int, int]:
    return _quotient(number, divisor), _remainder(number, divisor)


@device_function
def advance(address: int, offset: int) -> int:
    """An address up to 4 GiB further on."""
    return address + types.int64(types.uint32(offset))


# Memory


def _pointer(builder: Any, address: Any, size: int, word: Any, shared: bool) -> Any:
    kind = ir.IntType(8 * size) if size < 4 else ir.VectorType(word, size // 4)
    return builder.inttoptr(address, kind.as_pointer(_SHARED if shared else _GLOBAL))


def _slots(builder: Any, array: Any, at: Any, count: int) -> list[Any]:
    return [builder.gep(array, [builder.add(at, at.type(index))]) for index in range(count)]


@cache
def loader(size: int, shared: bool = False) -> DeviceFunction:
    def emit(builder: Any, array: Any, at: Any, address: Any) -> None:
        pointer = _pointer(builder, address, size, array.type.pointee, shared)
        loaded = builder.load(pointer, align=size)
        for index, slot in enumerate(_slots(builder, array, at, max(1, size // 4))):
            if size < 4:
                builder.store(builder.zext(loaded, _I32), slot)
            else:
                builder.store(builder.extract_element(loaded, _I32(index)), slot)

    return _primitive(types.void, emit)


@cache
def storer(size: int, shared: bool = False) -> DeviceFunction:
    def emit(builder: Any, array: Any, at: Any, address: Any) -> None:
        pointer = _pointer(builder, address, size, array.type.pointee, shared)
        words = [builder.load(slot) for slot in _slots(builder, array, at, max(1, size // 4))]
        if size < 4:
            stored = builder.trunc(words[0], pointer.type.pointee)
        else:
            stored = pointer.type.pointee(ir.Undefined)
            for index, word in enumerate(words):
                stored = builder.insert_element(stored, word, _I32(index))
        builder.store(stored, pointer, align=size)

    return _primitive(types.void, emit)


def _emit_shared_memory(builder: Any) -> Any:
    name, kind = "block_memory", ir.ArrayType(ir.IntType(8), 0)
    memory = builder.module.globals.get(name) or ir.GlobalVariable(
        builder.module, kind, name, _SHARED
    )
    memory.align, memory.linkage = 128, "external"
    return builder.ptrtoint(memory, ir.IntType(64))


prefetch = _instruction("prefetch.global.L2 [$0];", "", "l")
shared_memory = _primitive(types.int64, _emit_shared_memory)  # the address of the block's share
start_shared_copy = _instruction("cp.async.cg.shared.global [$0], [$1], 16;", "", "rl")
finish_shared_copies = _instruction("cp.async.wait_all;")
show_shared_to_wgmma = _instruction("fence.proxy.async.shared::cta;")


# Tensor cores. Every element type multiplies 16 rows by 8 columns over eight 32-bit words.

_DEPTHS = {"bit": 256, "uint8": 32, "unsigned": 32, "float16": 16, "float32": 8}
_OPERANDS = {"bit": "s32.b1.b1", "uint8": "s32.u8.s8", "float16": "f32.f16.f16"}
_OPERANDS["float32"] = "f32.tf32.tf32"  # of whose 24 bits only the first 11 count
_OPERANDS["unsigned"] = "s32.u8.u8"  # bytes whose weights are unsigned too


@cache
def mma(element: str) -> DeviceFunction:
    """`mma(sums, at, a0, a1, a2, a3, b0, b1)` adds a warp's 16x8 product to sums[at : at + 4].

    Lane 4g + q gives words q and q + 4 of rows g (a0, a2) and g + 8 (a1, a3), and of column g.
    It gets columns 2q and 2q + 1 of row g, then of row g + 8. Bits are multiplied by AND.
    """
    operands = _OPERANDS[element]
    text = (
        f"mma.sync.aligned.m16n8k{_DEPTHS[element]}.row.col.{operands}.{operands[:3]}"
        f"{'.and.popc' * (element == 'bit')} "
        f"{_listed(0, 4)}, {_listed(4, 4)}, {_listed(8, 2)}, {_listed(0, 4)};"
    )

    def emit(builder: Any, sums: Any, at: Any, *words: Any) -> None:
        fragments = [builder.trunc(word, _I32) for word in words]
        _update(builder, text, _slots(builder, sums, at, 4), True, "r" * 6, fragments)

    return _primitive(types.void, emit)


@cache
def turing_mma(element: str) -> DeviceFunction:
    """`mma` in Turing's smaller shapes, which take one word at a time. Bits meet by XOR."""
    operands, halves = _OPERANDS[element], 2 if element == "float16" else 1  # of 8 rows each
    held = _listed(0, 2 * halves)
    text = (
        f"mma.sync.aligned.m{8 * halves}n8k{_DEPTHS[element] // 2}.row.col.{operands}"
        f".{operands[:3]}{'.xor.popc' * (element == 'bit')} "
        f"{held}, {_listed(2 * halves, halves)}, {_listed(3 * halves, 1)}, {held};"
    )

    def emit(builder: Any, sums: Any, at: Any, *given: Any) -> None:
        # Each instruction stands alone. In one block, a sum could share a register with an input
        # of the same value, and overwrite it before the next instruction has read it.
        slots, words = _slots(builder, sums, at, 4), [builder.trunc(x, _I32) for x in given]
        for word, half in product(range(2), range(0, 2, halves)):
            inputs = [*words[2 * word + half :][:halves], words[4 + word]]
            _update(builder, text, slots[2 * half :][: 2 * halves], True, "r" * len(inputs), inputs)

    return _primitive(types.void, emit)


def wgmma(
    element: str, pairs: int, columns: int, slices: Sequence[tuple[int, int]], adds: bool
) -> DeviceFunction:
    """`wgmma(sums, words, address)`: `mma` for some pairs of rows, and each pair of `slices`.

    Four warps call it at once, on words [pairs, 2, slices, 2] and sums [pairs, columns / 8, 4].
    In shared memory, the weights are [slices, columns / 8, 2 halves, 8, 4 words].
    """
    count, depth = columns // 2, 2 * (max(slices)[0] + 1)
    sum_count, word_count = pairs * count, pairs * 2 * depth
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k{_DEPTHS[element]}.{_OPERANDS[element]}"
    name += ".and.popc" * (element == "bit")
    scales = {"float16": ", 1, 1, 0", "float32": ", 1, 1"}.get(element, "")
    lines = [
        "{.reg .pred add, start; setp.eq.u32 add, 0, 0; setp.ne.u32 start, 0, 0;",
        ".reg .b64 weights; .reg .b32 low; wgmma.fence.sync.aligned;",
    ]
    for step, (row_slice, k_slice) in enumerate(slices):
        # A descriptor counts in 16 bytes: the start, the next half, and the next 8 columns.
        lines.append(
            f"add.s32 low, ${sum_count + word_count}, {k_slice * columns * 2 + (8 << 16)};"
        )
        lines.append("mov.b64 weights, {low, 16};")
        for pair in range(pairs):
            first = sum_count + 2 * pair * depth + 2 * row_slice
            rows = f"{{${first}, ${first + depth}, ${first + 1}, ${first + depth + 1}}}"
            mode = "add" if adds or step else "start"
            lines.append(f"{name} {_listed(pair * count, count)}, {rows}, weights, {mode}{scales};")
    lines.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;}")

    def emit(builder: Any, sums: Any, words: Any, address: Any) -> None:
        zero, low_bits = address.type(0), builder.and_(builder.trunc(address, _I32), _I32(0x3FFFF))
        rows = [builder.load(slot) for slot in _slots(builder, words, zero, word_count)]
        operands = [*rows, builder.lshr(low_bits, _I32(4))]
        slots = _slots(builder, sums, zero, sum_count)
        _update(builder, "\n".join(lines), slots, adds, "r" * len(operands), operands)

    return _primitive(types.void, emit)
