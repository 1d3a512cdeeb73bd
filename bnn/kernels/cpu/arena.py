"""Where a segment's private buffers lie in a thread's working memory."""

from bnn.kernels.alignment import CACHE_LINE
from bnn.kernels.device import Segment, share_buffers
from bnn.kernels.launch import Buffer
from bnn.kernels.layout import Layout
from bnn.packing import round_up


def lay_out_arena(segment: Segment) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset and the arena's size, in bytes for each image that the arena holds.

    A buffer with no zeros to keep can lie over any dead one, which keeps a large network in cache.
    """
    last_use = {
        t.buffer: launch for launch in segment.launches for t in launch.reads + launch.writes
    }
    owners = share_buffers(segment.launches, segment.boundary)
    offsets: dict[Buffer, int] = {}
    fixed = 0
    for buffer, owner in owners.items():
        if _keeps_zeros(buffer.layout):
            offsets[buffer] = fixed if buffer is owner else offsets[owner]
            fixed += _size(buffer) if buffer is owner else 0
    live: list[Buffer] = []
    for launch in segment.launches:
        for buffer in (tensor.buffer for tensor in launch.writes):
            if buffer in owners and buffer not in offsets:
                start = fixed
                for other in sorted(live, key=offsets.__getitem__):
                    if start + _size(buffer) > offsets[other]:
                        start = offsets[other] + _size(other)
                offsets[buffer] = start
                live.append(buffer)
        live = [buffer for buffer in live if last_use[buffer] is not launch]
    return offsets, max((start + _size(buffer) for buffer, start in offsets.items()), default=0)


def _keeps_zeros(layout: Layout) -> bool:
    return any(layout.halo) or layout.slots != Layout.dense(layout.shape, layout.element).slots


def _size(buffer: Buffer) -> int:
    return round_up(buffer.layout.image_bytes, CACHE_LINE)
