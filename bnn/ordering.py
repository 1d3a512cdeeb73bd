"""The order of layers that lets the planner fuse the most: it joins only neighbours."""

from collections import Counter
from collections.abc import Mapping

from bnn import layers
from bnn.values import INPUT, Value


def fusing_order(
    made: Mapping[str, layers.Layer], values: Mapping[str, Value], last: str
) -> list[str]:
    """The layers that `last` needs. Each branch stays in one piece, and shortcuts come first.

    The order follows from what each layer reads, and not from the order of `made`.
    """
    needed = _depth_first(last, {name: layer.inputs for name, layer in made.items()})
    reads = Counter(source for name in needed for source in made[name].inputs)

    def worth_fusing(name: str) -> int:
        """An add joins the branch before it, which had best be a binary convolution's."""
        while name != INPUT and reads[name] == 1:
            layer = made[name]
            if isinstance(layer, layers.Weighted):
                return 3 if values[layer.inputs[0]].kind == "bits" else 2
            if layer.joins or isinstance(layer, layers.AvgPool):
                return 1
            name = layer.inputs[0]
        return 0

    sources = {
        name: tuple(sorted(made[name].inputs, key=worth_fusing))
        if isinstance(made[name], layers.Pointwise)
        else made[name].inputs
        for name in needed
    }
    # A step follows what it reads at once: one kernel then stores both the value and the bits.
    steps = {
        made[name].inputs[0]: name
        for name in reversed(needed)
        if isinstance(made[name], layers.Step)
    }
    order: dict[str, None] = {}
    for name in _depth_first(last, sources):
        order[name] = None
        if name in steps:
            order[steps[name]] = None
    return list(order)


def _depth_first(last: str, sources: Mapping[str, tuple[str, ...]]) -> list[str]:
    done = {INPUT: None}
    path = [last]
    while path:
        waiting = next((name for name in sources[path[-1]] if name not in done), None)
        if waiting:
            path.append(waiting)
        else:
            done[path.pop()] = None
    return list(done)[1:]
