"""The loop that takes a task through its launches, block by block and pass by pass."""

from bnn.kernels.cpu.jit.compiler import Kernel, inline
from bnn.kernels.cpu.jit.primitives import call, entry, record
from bnn.kernels.cpu.records import CacheBlock, Pass, Routine, Task, ThreadMemory
from bnn.kernels.cpu.targets import Target


@inline
def _run_block(
    task: Task, own: ThreadMemory, routine: Routine, done: int, pixel: int, count: int, channel: int
) -> None:
    """The task has finished `done` images, and `pixel` counts from the start of the next."""
    image, position = pixel // routine.positions, pixel % routine.positions
    stop = min(task.channel_stop, routine.channels, channel + routine.block_channels)
    for index in range(routine.pass_count):
        each = record(Pass, routine.passes, index)
        if each.boundary >= 0:
            data = entry(task.boundary, each.boundary) + (task.image + done) * each.image_bytes
        else:
            data = (task.arena or own.arena) + each.arena_offset * task.capacity
            data += task.arena_image * each.image_bytes
        block = CacheBlock(
            own.values,
            4 * routine.block_channels,
            position,
            count,
            channel,
            stop - channel,
            data + image * each.image_bytes,
            each.places + 8 * position,
            own.scratch,
        )
        call(each.kernel, each.arguments, block)


def run_task(target: Target) -> Kernel:
    def kernel(task: Task, own: ThreadMemory) -> None:
        for done in range(0, task.images, task.capacity):
            images = min(task.capacity, task.images - done)
            for index in range(task.routine_count):
                routine = record(Routine, task.routines, index)
                length = min(task.position_stop, routine.positions) - task.position
                # Blocks may run across whole images, or a gemm's would have only one pixel.
                runs = images
                if length == routine.positions:
                    runs, length = 1, images * length
                channel_stop = min(task.channel_stop, routine.channels)
                for channel in range(task.channel, channel_stop, routine.block_channels):
                    for run in range(runs):
                        first = run * routine.positions + task.position
                        for start in range(0, length, routine.block_pixels):
                            count = min(routine.block_pixels, length - start)
                            _run_block(task, own, routine, done, first + start, count, channel)

    return kernel
