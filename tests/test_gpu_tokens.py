"""Attention and norms on a GPU. Elsewhere, the tiny cases run in the simulator."""

import cases
import pytest
import token_cases
from test_gpu_kernels import TINY, on_gpu, pretend  # noqa: F401

from bnn import layers
from bnn.operations import Attention
from bnn.plan.planner import make_plan

pytestmark = pytest.mark.gpu

# Tokens, heads, and each head's depth and width; then what sets the case apart.
TINY_ATTENTION = [
    ((5, 2, 35, 8), {}),
    ((3, 2, 8, 40), {"windows": 2, "mask": "pairs", "flags": (1, 0, 0, 1)}),
]
ATTENTION = [
    ((197, 3, 64, 64), {}),
    ((128, 2, 64, 64), {"softmax": False, "mask": "keys"}),
    ((49, 3, 32, 32), {"windows": 4, "mask": "pairs"}),
    ((264, 2, 200, 128), {"mask": "keys", "flags": (0, 1, 1, 1)}),
    ((33, 1, 70, 5), {"softmax": False, "flags": (1, 1, 0, 0)}),
    ((1000, 2, 24, 24), {"flags": (1, 0, 0, 1)}),
]


@pytest.mark.parametrize("family", ["hopper"] if TINY else ["hopper", "turing"])
@pytest.mark.parametrize(("sizes", "options"), TINY_ATTENTION + ([] if TINY else ATTENTION))
def test_attention(sizes, options, family, pretend):  # noqa: F811
    pretend(family)
    network, images = token_cases.binary_attention(*sizes, **options, count=1 if TINY else 3)
    launches = make_plan(network, on_gpu(network)).launches
    assert any(isinstance(launch.operation, Attention) for launch in launches)
    cases.check(network, images, on_gpu(network))


@pytest.mark.parametrize(
    ("channels", "groups"),
    [(96, 0), (40, 0), (26, 2)] + ([] if TINY else [(384, 0), (1000, 1), (1182, 6), (4100, 0)]),
)
def test_norms_by_teams(channels, groups):
    build = cases.Builder(channels, (1, 3, channels), "float32", count=1 if TINY else 50)
    build.add(layers.Softmax, groups=groups) if groups else build.add(layers.LayerNorm).scale()
    network, images = build.add(layers.Add, inputs=(build.last, build.step().last)).done()
    cases.check(network, images, on_gpu(network))
