"""The order of layers that lets the planner fuse the most: it joins only neighbours."""

from collections import Counter
from collections.abc import Collection, Mapping

from bnn import layers
from bnn.values import Value


def fusing_order(
    made: Mapping[str, layers.Layer], values: Mapping[str, Value], outputs: Collection[str]
) -> list[str]:
    """The layers that `outputs` need. Each branch stays in one piece, and shortcuts come first.

    The order follows from what each layer reads, and not from the order of `made`.
    """
    needed = _depth_first(outputs, {name: layer.inputs for name, layer in made.items()})
    reads = Counter([*outputs, *(source for name in needed for source in made[name].inputs)])

    def worth_fusing(name: str) -> int:
        """An add joins the branch before it, which had best be a binary convolution's."""
        while name in made and reads[name] == 1:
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
    for name in _depth_first(outputs, sources):
        order[name] = None
        if name in steps:
            order[steps[name]] = None
    return list(order)


def _depth_first(outputs: Collection[str], sources: Mapping[str, tuple[str, ...]]) -> list[str]:
    done: dict[str, None] = {}
    for output in outputs:
        path = [output]
        while path:
            layers_read = (name for name in sources[path[-1]] if name in sources)
            if waiting := next((name for name in layers_read if name not in done), None):
                path.append(waiting)
            else:
                done[path.pop()] = None
    return list(done)
