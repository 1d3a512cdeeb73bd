"""The kinds of layer. Each class holds its fields, rules, model.yaml keys and lowering."""

# ruff: noqa: F403  (so that a new class needs no line here)
from bnn.layers.base import Layer
from bnn.layers.pointwise import *
from bnn.layers.products import *
from bnn.layers.reductions import *
from bnn.layers.thresholds import *
from bnn.layers.views import *

LAYER_TYPES: dict[str, type[Layer]] = {
    kind.type: kind
    for kind in list(globals().values())
    if isinstance(kind, type) and issubclass(kind, Layer) and hasattr(kind, "type")
}
