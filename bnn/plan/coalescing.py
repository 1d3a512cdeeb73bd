"""A Map that only moves values goes, if its source can lie in its target's buffer all along."""

from bnn import operations as ops
from bnn.kernels.launch import Launch, Tensor
from bnn.plan.flow import (
    WHOLE_STORE,
    Flow,
    Use,
    is_slice,
    only_moves,
    overlap,
    same_numbers,
    sliced,
)
from bnn.profiles import CPU


def coalesce(flow: Flow, at: int, launch: Launch) -> None:
    source, target = launch.source, launch.value
    if not (target and only_moves(launch) and _has_room(source, target)):
        return
    old, new = source.buffer, target.buffer
    uses = flow.uses(old, but=at)
    if old is new or old in flow.ends or new in flow.ends:
        return
    if not all(_can_move(use, target) for use in uses):
        return
    # Writers convert to any type as they store, but a reader's arithmetic depends on the type.
    converts = not same_numbers(source, target)
    if converts and not all(use.writes and use.tensor == source for use in uses):
        return

    def moved(tensor: Tensor) -> Tensor:
        first = tensor.layout.first_slot - source.layout.first_slot
        return sliced(target, first, tensor.layout.shape[2])

    stores = [use for use in flow.uses(new, but=at) if use.writes]
    held = [use._replace(tensor=moved(use.tensor)) for use in uses]
    if any(_spoils(store, use) for store in stores for use in (*held, Use(at, launch, target, 0))):
        return
    if any(use.writes and use.at > at and overlap(use.tensor, target) for use in held):
        return
    del flow.launches[at]
    flow.forget(old, lambda x: converts or any(overlap(moved(x), use.tensor) for use in stores))
    flow.relocate(old, moved)


def _has_room(source: Tensor, target: Tensor) -> bool:
    """Whether the source's whole buffer fits around the target, with no octet shared."""
    if source.layout.element == "bit" or not (is_slice(source) and is_slice(target)):
        return False
    count, firsts = source.layout.shape[2], [x.layout.first_slot for x in (source, target)]
    rests = [x.buffer.layout.shape[2] - x.layout.first_slot - count for x in (source, target)]
    edges = [*firsts, count] if any(rests) else firsts
    return (
        firsts[0] <= firsts[1]
        and rests[0] <= rests[1]
        and not any(edge % WHOLE_STORE for edge in edges)
    )


def _can_move(use: Use, target: Tensor) -> bool:
    launch, whole = use.launch, target.buffer.layout
    # The CPU maps narrow pixels by whole rows, which would put their halo through the stages.
    by_rows = launch.placement.device == CPU and isinstance(launch.operation, ops.Map)
    fills_halo = use.writes and by_rows and launch.stages and whole.stored_shape != whole.shape
    return launch.placement.fuse and use.takes_slices and not fills_halo


def _spoils(store: Use, use: Use) -> bool:
    """Whether the store comes too soon. A stage may read the very element that it replaces."""
    is_stage = bool(use.position) and not use.launch.source_stages  # those read a whole window
    in_place = store.at == use.at and is_stage and store.tensor == use.tensor
    return store.at <= use.at and overlap(store.tensor, use.tensor) and not in_place
