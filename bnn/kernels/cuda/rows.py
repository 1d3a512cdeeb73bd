"""The rows of a tensor-core kernel: which windows a thread has, and how it loads them."""

from bnn.kernels.cuda.ptx import (
    advance,
    device_function,
    divide,
    int32,
    loader,
    maximum,
    minimum,
    prefetch,
    registers,
    unrolled,
)
from bnn.kernels.cuda.tensor_specs import OverlappingPool, TensorKernel
from bnn.kernels.gpu.epilogue import set_place
from bnn.kernels.gpu.primitives import DeviceFunction, Registers
from bnn.kernels.gpu.specs import Arguments
from bnn.kernels.gpu.windows import window_finder


def locator(spec: TensorKernel) -> DeviceFunction:
    """A thread's places: one window of neighbouring images, or windows that lie eight apart."""
    height, width, _ = spec.epilogue.shape
    place_count, by_image = spec.places, spec.tiling.by_image

    @device_function
    def locate(call: Arguments, places: Registers, first_window: int) -> None:
        for place in unrolled(place_count):
            image, window = divide(first_window + (0 if by_image else 8 * place), height * width)
            y, x = divide(window, width)
            if by_image:  # the last images overlap those before, and are merely stored twice
                first = minimum(place_count * image, call.images - place_count)
                set_place(places, place, first + place, y, x, True)
            else:
                set_place(places, place, minimum(image, call.images - 1), y, x, image < call.images)

    return locate


def member_finder(spec: TensorKernel) -> DeviceFunction:
    """Where in its pool a thread's row lies. Spare rows repeat the pool's last window."""
    members, (pool_rows, pool_columns) = spec.members, spec.product.pool

    @device_function
    def find_member(turn: int, row: int) -> tuple[int, int]:
        member = minimum(turn * members + row % members, pool_rows * pool_columns - 1)
        return divide(member, pool_columns)

    return find_member


def gatherer(spec: TensorKernel) -> DeviceFunction:
    """Load one chunk of each row. A quad's threads take its vectors in turn.

    Past the window's end they load its last vectors again, whose weights are zero there.
    Addresses are written as one per place plus constants, so that the compiler sees where a pool's
    windows overlap, and loads those words once.
    """
    walk, vector, depth = spec.product.walk, spec.tiling.vector, 2 * spec.tiling.k_slices
    rows, members, by_image = spec.tiling.rows, spec.members, spec.tiling.by_image
    columns, row_step, column_step = walk.columns, walk.row_step, walk.column_step
    image_bytes, down_bytes, across_bytes = 4 * walk.image, 4 * walk.down, 4 * walk.across
    tap_vectors, last_vector = walk.depth // vector, walk.words // vector - 1
    loads, quads_share_taps = depth // vector, tap_vectors % 4 == 0
    needed, (pool_rows, pool_columns) = spec.chunk_words // vector, spec.product.pool
    find_member, find_window = member_finder(spec), window_finder(spec.product)
    load = loader(4 * vector)

    @device_function
    def vector_offset(index: int) -> int:
        tap, part = divide(index, tap_vectors)
        row, column = divide(tap, columns)
        return 4 * (row * row_step + column * column_step + part * vector)

    @device_function
    def gather(
        call: Arguments, words: Registers, places: Registers, turn: int, chunk: int, quad: int
    ) -> None:
        for row in unrolled(rows):
            place, (down, across) = 0 if by_image else row // members, find_member(turn, row)
            further = row * image_bytes if by_image else down * down_bytes + across * across_bytes
            y, x = places[place, 1] * pool_rows, places[place, 2] * pool_columns
            window = find_window(places[place, 0], y, x)
            for index in unrolled(needed):
                first = 4 * (chunk * loads + index)
                if quads_share_taps:
                    own, common = 4 * vector * quad, vector_offset(minimum(first, last_vector - 3))
                else:
                    own, common = vector_offset(minimum(first + quad, last_vector)), 0
                address = advance(call.source, window + own) + (further + common)
                load(words, row * depth + index * vector, address)
            for index in unrolled(depth - needed * vector):
                words[row * depth + needed * vector + index] = 0

    return gather


def window_prefetcher(spec: TensorKernel) -> DeviceFunction:
    """A warp that goes down a strip meets new rows only in its last chunks, so it asks early."""
    walk, find_window = spec.product.walk, window_finder(spec.product)
    last_row, row_bytes = walk.rows - 1, 4 * walk.row_step
    is_wanted = isinstance(spec.pool_after, OverlappingPool) and spec.tiling.chunks > 1

    @device_function
    def fetch(call: Arguments, places: Registers, quad: int) -> None:
        if is_wanted:
            window = find_window(places[1, 0], places[1, 1], places[1, 2])
            prefetch(advance(call.source, window + maximum(last_row - quad, 0) * row_bytes))

    return fetch


def row_prefetcher(spec: TensorKernel) -> DeviceFunction:
    """Draw a later tile's windows into the cache. Each of a quad's threads takes a row of taps."""
    walk, (pool_rows, pool_columns) = spec.product.walk, spec.product.pool
    locate, find_window, place_count = locator(spec), window_finder(spec.product), spec.places
    row_bytes, image_bytes, images = 4 * walk.row_step, 4 * walk.image, spec.images_together
    reach = (walk.rows - 1) * row_bytes + (pool_rows - 1) * 4 * walk.down

    @device_function
    def fetch(call: Arguments, first_window: int, quad: int) -> None:
        places = registers((place_count, 4), int32)
        locate(call, places, first_window)
        window = find_window(places[0, 0], places[0, 1] * pool_rows, places[0, 2] * pool_columns)
        address = advance(call.source, window + minimum(quad * row_bytes, reach))
        for image in unrolled(images):
            prefetch(address + image * image_bytes)

    return fetch
