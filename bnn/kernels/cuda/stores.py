"""How the tensor kernel stores its values."""

from bnn.kernels.cuda.ptx import (
    as_word,
    device_function,
    float32,
    from_lane,
    int32,
    registers,
    storer,
    thread_index,
    unrolled,
)
from bnn.kernels.gpu import epilogue as plain
from bnn.kernels.gpu.elements import addresser
from bnn.kernels.gpu.primitives import DeviceFunction, Registers
from bnn.kernels.gpu.specs import OCTET, WARP, Arguments, Epilogue, Fragment


def value_storer(epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    """Memory takes 32 bytes at once, and an octet of float32 needs two stores of half that.

    So two neighbouring threads swap half an octet, and store each of their octets together.
    """
    layout, (place_count, octets, octet_step, _) = epilogue.value, fragment
    assert layout
    channels, address, store_quad = layout.shape[2], addresser(layout), storer(16)
    is_ragged = layout.slots % OCTET or layout.first_slot % OCTET or channels % (2 * OCTET)
    if layout.element != "float32" or is_ragged:
        return plain.value_storer(epilogue, fragment)

    @device_function
    def store(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        words, lane = registers(OCTET, int32), thread_index()[0] & WARP - 1
        is_odd = int32(lane & 1) != 0
        for each in unrolled(place_count * octets):
            for index in unrolled(4):
                low = as_word(float32(numbers[each * OCTET + index]))
                high = as_word(float32(numbers[each * OCTET + 4 + index]))
                got = from_lane(low if is_odd else high, lane ^ 1)
                words[index], words[4 + index] = got if is_odd else low, high if is_odd else got
            place, first = each // octets, channel + each % octets * octet_step
            if (places[place, 3] != 0) & (int32(first) < channels):
                image, y, x = places[place, 0], places[place, 1], places[place, 2]
                target = address(call.value, image, y, x, first - 4 * (lane & 1))
                store_quad(words, 0, target)
                store_quad(words, 4, target + 4 * OCTET)

    return store
