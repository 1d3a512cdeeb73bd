"""The kernel behind all seven profiles.

The grid's blocks cut the work into tiles of windows, octets and images. A profile is no more than
the size of those tiles, which is an argument. A block's threads share its tile.
"""

from typing import Any

from bnn.kernels.gpu import direct, matmuls, norms, reductions, specs, views
from bnn.kernels.gpu.epilogue import epilogue_function, set_place
from bnn.kernels.gpu.primitives import (
    DeviceFunction,
    Registers,
    await_previous_kernel,
    block_index,
    block_size,
    device_function,
    divide,
    float32,
    int32,
    int64,
    let_next_kernel_start,
    minimum,
    registers,
    thread_index,
    unrolled,
)
from bnn.kernels.gpu.signs import mask_loader
from bnn.kernels.gpu.specs import OCTET, Arguments, Epilogue, Fragment, ProfileKernel
from bnn.packing import ceil_div
from bnn.values import Shape

# Each makes `compute(call, numbers, places, channel)`, which yields an octet for each place.
_COMPUTATIONS: dict[type, Any] = {
    specs.DirectDot: direct.dot,
    specs.Multiplying: matmuls.matmul,
    specs.Embedding: views.embedding,
    specs.Pooling: reductions.pool,
    specs.ChannelPooling: reductions.channel_pool,
    specs.Mapping: views.mapping,
    specs.Gathering: views.gathering,
    specs.Interpolation: views.interpolation,
}


def kernel_body(spec: specs.Spec) -> DeviceFunction:
    if isinstance(spec, ProfileKernel):
        return _profile_kernel(spec)
    finish = octet_epilogue(spec.epilogue, Fragment(1, spec.octets, spec.team * OCTET))
    return _over_tiles(norms.norm(spec, finish), spec.epilogue.shape, 1)


def _profile_kernel(spec: ProfileKernel) -> DeviceFunction:
    together = spec.together
    compute = _COMPUTATIONS[type(spec.operation)](spec.operation, spec.epilogue, together)
    finish = octet_epilogue(spec.epilogue, Fragment(together))
    kind, size = float32 if spec.epilogue.is_float else int32, together * OCTET

    @device_function
    def visit(call: Arguments, places: Registers, octet: int, stop: int, stride: int) -> None:
        numbers = registers(size, kind)
        while int32(octet) < int32(stop):
            compute(call, numbers, places, octet * OCTET)
            finish(call, numbers, places, octet * OCTET)
            octet += stride

    return _over_tiles(visit, spec.epilogue.shape, together)


def octet_epilogue(epilogue: Epilogue, fragment: Fragment) -> DeviceFunction:
    """`finish(call, numbers, places, channel)`, for a thread whose channels change."""
    load_masks, finish = mask_loader(epilogue, fragment), epilogue_function(epilogue, fragment)
    mask_count = fragment.octets

    @device_function
    def finish_octet(call: Arguments, numbers: Registers, places: Registers, channel: int) -> None:
        masks = registers(mask_count, int32)
        load_masks(call, masks, channel)
        finish(call, numbers, places, channel, masks)

    return finish_octet


def _over_tiles(visit: DeviceFunction, shape: Shape, together: int) -> DeviceFunction:
    """Call `visit(call, places, first octet, stop, stride)` for each of a thread's windows."""
    height, width, channels = shape
    octets = ceil_div(channels, OCTET)

    def kernel(call: Arguments) -> None:
        let_next_kernel_start()
        await_previous_kernel()
        window_block, octet_block, image_block = block_index()
        octet_lane, window_lane, image_lane = thread_index()
        octet_lanes, window_lanes, image_lanes = block_size()
        first_octet = octet_block * call.tile_octets + octet_lane
        octet_stop = minimum(octets, (octet_block + 1) * call.tile_octets)
        if octets == 1:  # said again in constants, so that the compiler drops the loop
            first_octet, octet_stop, octet_lanes = 0, 1, 1
        window_stop = minimum(height * width, (window_block + 1) * call.tile_windows)
        image_stop = minimum(call.images, (image_block + 1) * call.tile_images)
        places = registers((together, 4), int64)

        image = image_block * call.tile_images + image_lane * together
        while int32(image) < image_stop:
            # The last images overlap those before, and are merely computed twice.
            first = minimum(image, call.images - together)
            window = window_block * call.tile_windows + window_lane
            while int32(window) < window_stop:
                y, x = divide(window, width)
                for place in unrolled(together):
                    set_place(places, place, first + place, y, x, True)
                visit(call, places, first_octet, octet_stop, octet_lanes)
                window += window_lanes
            image += image_lanes * together

    return kernel
