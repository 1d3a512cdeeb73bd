"""The kernels that transformers need. Without a GPU, the tiny cases run in the simulator."""

import cases
import pytest
import token_cases
from opencl_cases import check_scores
from test_gpu_kernels import STAGED_PATHS, TINY, on_gpu, pretend  # noqa: F401

from bnn import layers
from bnn.operations import Attention
from bnn.plan.planner import make_plan
from bnn.profiles import Placement

pytestmark = pytest.mark.gpu

# Tokens, heads, each head's depth and width, windows, extras, and which inputs are unsigned.
ATTENTION = [
    (5, 1, 35, 8, 1, ["softmax"]),
    (3, 1, 8, 8, 1, ["bias", "mask", "softmax"], (1, 0, 0, 1)),
]
ATTENTION += [
    (197, 3, 64, 64, 1, ["softmax"]),
    (128, 2, 64, 64, 1, ["key mask"]),
    (49, 3, 32, 32, 4, ["split", "bias", "softmax", "shortcuts"]),
    (264, 2, 200, 128, 1, ["key mask", "softmax"], (0, 1, 1, 1)),
    (33, 1, 70, 5, 1, [], (1, 1, 0, 0)),
    (21, 2, 40, 24, 2, ["mask"]),
    (1000, 2, 24, 24, 1, ["softmax"], (1, 0, 0, 1)),
] * (not TINY)
NORMS = [(96, 0), (26, 2)] + [(40, 0), (384, 0), (1000, 1), (1182, 6), (4100, 0)] * (not TINY)
check = check_scores if TINY else cases.check  # the simulator has time for one run


@pytest.mark.parametrize(
    ("case", "family"),
    [(case, "ampere") for case in ATTENTION]
    + [(case, family) for case in ATTENTION[2:4] for family in ("turing", "blackwell")],
)
def test_attention(case, family, pretend):  # noqa: F811
    pretend(family)
    network, images = token_cases.binary_attention(*case, count=1 if TINY else 3)
    kernels = ("popcount" if TINY and x.type == "conv" else "auto" for x in network.layers)
    placements = [Placement("gpu:0", kernel=kernel) for kernel in kernels]
    launches = make_plan(network, placements).launches
    assert any(isinstance(launch.operation, Attention) for launch in launches)
    check(network, images, placements)


@pytest.mark.skipif(not (TINY and cases.seeds(0)), reason="BNN_TEST_SEEDS simulates such a card")
def test_attention_without_tensor_cores(pretend):  # noqa: F811
    pretend("popcount", capability=(7, 0))
    network, images = token_cases.binary_attention(*ATTENTION[0])
    check(network, images, on_gpu(network))


@pytest.mark.parametrize(("channels", "groups"), NORMS)
def test_norms_by_teams(channels, groups):
    build = cases.Builder(channels, (1, 3, channels), "float32", count=1 if TINY else 50)
    build.add(layers.Softmax, groups=groups) if groups else build.add(layers.LayerNorm).scale()
    network, images = build.add(layers.Add, inputs=(build.last, build.step().last)).done()
    cases.check(network, images, on_gpu(network))


@pytest.mark.parametrize("channels", [60] if TINY else [60, 130, 256])
@pytest.mark.parametrize("path", ["hopper-wide"] if TINY else ["popcount", *STAGED_PATHS])
def test_bands(channels, path, pretend):  # noqa: F811
    network, images = token_cases.banded(channels, count=2 if TINY else 300)
    check(network, images, on_gpu(network, kernel=pretend(path)))
