"""Where a segment's private buffers lie in its working memory."""

from collections import defaultdict
from itertools import accumulate

from bnn.kernels.device import Segment
from bnn.kernels.launch import Buffer
from bnn.kernels.layout import Layout
from bnn.packing import round_up


def lay_out_arena(segment: Segment, alignment: int) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset and the arena's size, in bytes for each image that the arena holds.

    A buffer takes the first gap between the live buffers of its region.
    """
    last_use = {buffer: launch for launch in segment.launches for buffer in launch.buffers}
    sizes = {buffer: round_up(buffer.layout.image_bytes, alignment) for buffer in last_use}
    offsets: dict[Buffer, int] = {}
    live: dict[Layout | None, list[Buffer]] = defaultdict(list)
    extents: dict[Layout | None, int] = {}
    for launch in segment.launches:
        private = [buffer for buffer in launch.buffers if buffer not in segment.boundary]
        for buffer in (buffer for buffer in private if buffer not in offsets):
            region, start = _region(buffer), 0
            for other in sorted(live[region], key=offsets.__getitem__):
                if start + sizes[buffer] > offsets[other]:
                    start = offsets[other] + sizes[other]
            offsets[buffer] = start
            live[region].append(buffer)
            extents[region] = max(extents.get(region, 0), start + sizes[buffer])
        for buffer in (buffer for buffer in private if last_use[buffer] is launch):
            live[_region(buffer)].remove(buffer)
    *starts, total = accumulate(extents.values(), initial=0)
    bases = dict(zip(extents, starts, strict=True))
    return {buffer: bases[_region(buffer)] + start for buffer, start in offsets.items()}, total


def _region(buffer: Buffer) -> Layout | None:
    """Halos and spare slots must stay zero, so a layout with either gets a region of its own."""
    layout = buffer.layout
    return layout if any(layout.halo) or layout.slots != layout.shape[2] else None
