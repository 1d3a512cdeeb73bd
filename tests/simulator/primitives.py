"""`bnn.kernels.cuda.ptx` in plain Python. Every access is checked for bounds and alignment."""

import ctypes
import math
import struct
import sys
import threading
import weakref

import numpy as np

from bnn.kernels.gpu.primitives import linked

float32 = np.float32
unrolled, divide, minimum, maximum = range, divmod, min, max

sqrt, exp, log, tanh, nearest_whole = np.sqrt, np.exp, np.log, np.tanh, np.rint
erf, quick_power_of_two = math.erf, np.exp2

allocations = weakref.WeakValueDictionary()  # by address
_lock = threading.Lock()


def device_function(function):
    return linked(function, sys.modules[__name__])


def int32(number):
    return (int(number) + 2**31) % 2**32 - 2**31


int64 = int32  # only small indices have this type


class _Registers:
    """Integers come out as Python's, which, like Numba's, don't wrap until they are stored."""

    def __init__(self, shape, kind):
        self.kind, self.held = kind, {}
        self.size = math.prod(shape) if isinstance(shape, tuple) else shape

    def __getitem__(self, index):
        return self.held.get(index, 0x5A5A5A5A if self.kind is int32 else self.kind("nan"))

    def __setitem__(self, index, number):
        assert isinstance(index, tuple) or 0 <= index < self.size
        self.held[index] = self.kind(number)

    def set_word(self, index, word):
        self[index] = word if self.kind is int32 else as_float(word)

    def word(self, index):
        return self[index] if self.kind is int32 else as_word(self[index])


registers = _Registers


def _triple(dimensions):
    return dimensions.x, dimensions.y, dimensions.z


def thread_index():
    return _triple(threading.current_thread().threadIdx)


def block_index():
    return _triple(threading.current_thread().blockIdx)


def block_size():
    return tuple(threading.current_thread()._manager._block_dim)


def grid_size():
    return tuple(threading.current_thread()._manager._grid_dim)


def _block_state(name, make):
    """Something that the threads of one block share."""
    manager = threading.current_thread()._manager
    with _lock:
        state = manager.__dict__.setdefault("state", {})
        if name not in state:
            state[name] = make()
        return state[name]


def sync_block():
    _block_state("barrier", lambda: threading.Barrier(math.prod(block_size()), timeout=60)).wait()


def _nothing():
    pass


let_next_kernel_start = await_previous_kernel = _nothing
finish_shared_copies = show_shared_to_wgmma = sync_warp = _nothing


def popcount(word):
    return (word & 0xFFFFFFFF).bit_count()


def majority(a, b, c):
    return int32(a & b | a & c | b & c)


def dot_bytes(unsigned, signed, total):
    pairs = zip(
        struct.pack("i", unsigned), struct.unpack("4b", struct.pack("i", signed)), strict=True
    )
    return int32(total + sum(a * b for a, b in pairs))


def shift_in_sign(word, number):
    return int32(word << 1 | (int32(number) < 0))


def spread_top_bits(first, second):
    tops = (first >> 15, first >> 31, second >> 15, second >> 31)
    return int32(sum(0xFF << 8 * byte for byte, top in enumerate(tops) if top & 1))


def fused_multiply_add(a, b, c):
    return float32(float(a) * float(b) + float(c))


def rounded_product(a, b):
    return float32(a) * float32(b)


def rounded_sum(a, b):
    return float32(a) + float32(b)


def rounded_difference(a, b):
    difference = float32(a) - float32(b)
    return float32("nan") if np.isnan(difference) else difference  # a GPU's NaN is positive


def rounded_quotient(a, b):
    return float32(a) / float32(b)


def reciprocal_root(number):
    return 1 / np.sqrt(float32(number))


def nearest_tf32(number):
    size = min((as_word(abs(number)) + 0x1000) & 0x7FFFE000, 0x7F7FE000)
    return as_word(float32(math.copysign(as_float(size), number)))


def pack_halves(low, high):
    return int(np.array([low, high], np.float16).view(np.int32)[0])


def low_half(word):
    return float32(np.uint16(word & 0xFFFF).view(np.float16))


def high_half(word):
    return low_half(word >> 16)


def as_float(word):
    return np.int32(word).view(float32)


def as_word(number):
    return int(float32(number).view(np.int32))


shared_size = 0  # of the launch under way


def shared_memory():
    return _block_state("shared", lambda: new_memory(shared_size, 0x5A)).ctypes.data


def new_memory(size, fill=0):
    block = np.full(size + 256, fill, np.uint8)
    memory = block[-block.ctypes.data % 256 :][:size]
    with _memory_lock:
        allocations[memory.ctypes.data] = memory
    return memory


_memory_lock = threading.Lock()
_recent = threading.local()


def _checked(address, size, alignment=None):
    assert address % (alignment or size) == 0, "misaligned access"
    known = _recent.__dict__.setdefault("ranges", [])
    if not any(start <= address <= stop - size for start, stop in known):
        with _memory_lock:
            ranges = [(start, start + len(memory)) for start, memory in allocations.items()]
        found = [(start, stop) for start, stop in ranges if start <= address <= stop - size]
        assert found, "access out of bounds"
        known += found
    return address


def loader(size, shared=False):
    def load(array, at, address):
        data = ctypes.string_at(_checked(address, size), size).ljust(4, b"\0")
        for index, (word,) in enumerate(struct.iter_unpack("i", data)):
            array.set_word(at + index, word)

    return load


def prefetch(address):
    _checked(address, 1)


def advance(address, offset):
    assert 0 <= offset < 2**32
    return address + offset


def storer(size, shared=False):
    def store(array, at, address):
        data = b"".join(struct.pack("i", array.word(at + i)) for i in range(max(1, size // 4)))
        ctypes.memmove(_checked(address, size), data, size)

    return store


def start_shared_copy(target, source):
    ctypes.memmove(_checked(target, 16), _checked(source, 16), 16)


def _warp_step(contribution, combine, team=32):
    """Every lane contributes, and gets its row of what `combine` makes of all contributions."""
    (x, y, z), (across, down, _) = thread_index(), block_size()
    warp, lane = divmod(x + across * (y + down * z), team)

    def make():
        given, results = [None] * team, [None]

        def action():
            results[0] = combine(np.array(given, np.int32))

        return given, results, threading.Barrier(team, action, timeout=60)

    given, results, barrier = _block_state(("warp", warp, combine), make)
    given[lane] = contribution
    barrier.wait()
    return results[0][lane]


def _pick_lanes(lanes):
    return lanes[lanes[:, 1], 0].tolist()


def from_lane(word, lane):
    return _warp_step((int32(word), lane), _pick_lanes)


def exchanger(team):
    def combine(lanes):
        return lanes[np.arange(team) ^ lanes[:, 1], 0].tolist()

    return lambda word, distance: _warp_step((int32(word), distance), combine, team)


def _product(element, rows, columns, by_xor=False):
    """Rows [16, words] by columns [n, words], as each lane's [n / 8, 4] sums."""
    rows, columns = np.ascontiguousarray(rows), np.ascontiguousarray(columns)
    if element == "bit":
        rows, columns = (np.unpackbits(x.view(np.uint8), axis=1) for x in (rows, columns))
    elif element == "uint8":
        rows, columns = rows.view(np.uint8), columns.view(np.int8)
    elif element == "unsigned":
        rows, columns = rows.view(np.uint8), columns.view(np.uint8)
    elif element == "float32":
        rows, columns = ((x & -0x2000).astype(np.int32).view(np.float32) for x in (rows, columns))
    else:
        rows, columns = rows.view(np.float16), columns.view(np.float16)
    sums = rows.astype(float) @ columns.astype(float).T
    if by_xor:
        sums = rows.sum(axis=1)[:, None] + columns.sum(axis=1) - 2 * sums
    return sums.reshape(2, 8, -1, 4, 2).transpose(1, 3, 2, 0, 4).reshape(32, -1)


def turing_mma(element):
    return mma(element, by_xor=element == "bit")


def mma(element, by_xor=False):
    def combine(lanes):
        rows = lanes[:, :4].reshape(8, 4, 2, 2).transpose(3, 0, 2, 1).reshape(16, 8)
        return _product(
            element, rows, lanes[:, 4:].reshape(8, 4, 2).swapaxes(1, 2).reshape(8, 8), by_xor
        )

    def multiply(sums, at, *words):
        for index, number in enumerate(_warp_step(words, combine)):
            sums[at + index] += number

    return multiply


def wgmma(element, pairs, columns, slices, adds):
    of_rows, of_weights = np.transpose(slices)
    row_slices, k_slices = max(of_rows) + 1, max(of_weights) + 1

    def combine(lanes):
        size = int(k_slices) * columns * 32
        start = _checked(shared_memory() + int(lanes[0, -1]), size, 16)
        weights = np.frombuffer(ctypes.string_at(start, size), np.int32)
        weights = weights.reshape(k_slices, -1, 2, 8, 4)[of_weights]
        weights = weights.transpose(1, 3, 0, 2, 4).reshape(columns, -1)
        rows = lanes[:, :-1].reshape(8, 4, pairs, 2, row_slices, 2)[..., of_rows, :]
        rows = rows.transpose(2, 3, 0, 4, 5, 1)
        return np.hstack([_product(element, pair.reshape(16, -1), weights) for pair in rows])

    def multiply(sums, words, address):
        given = [words[index] for index in range(4 * pairs * row_slices)]
        for index, number in enumerate(_warp_step([*given, address - shared_memory()], combine)):
            sums[index] = sums[index] + number if adds else number

    return multiply


retargeted = None  # nothing is compiled
