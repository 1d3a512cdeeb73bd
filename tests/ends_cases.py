"""Networks with several inputs and outputs."""

import numpy as np
from cases import Builder

from bnn import layers, reference
from bnn.network import Input, Network, Output, PixelScale


def branching(seed, count=5):
    """A picture, a row of floats and scaled pixels. Seed 0 returns every layer; others, a few."""
    build = Builder(seed, (3, 6, 4), layout="NCHW", count=count)
    others = [
        Input((40,), "float32", name="row"),
        Input((6, 4, 8), "float32", pixels=PixelScale(mean=(128.0,), std=(2.0,)), name="scaled"),
    ]
    images = {
        "input": build.images,
        "row": build.rng.integers(-3, 4, (count, 40)).astype(np.float32),
        "scaled": build.rng.integers(0, 256, (count, 6, 4, 8), dtype=np.uint8),
    }
    build.outputs |= {x.name: reference.input_values(x, images[x.name]) for x in others}
    view = build.add(layers.Flatten, inputs=["scaled"]).last
    bits = build.add(layers.Relu, inputs=["row"]).step().last
    sums = build.conv(8, source="input").scale().add(layers.Add, inputs=[build.last, "scaled"]).last
    build.step().conv(8).scale().add(layers.Concat, inputs=[build.last, sums])
    build.add(layers.Concat, inputs=[build.last, sums]).step().conv(32).step().maxpool()
    build.flatten().flatten().add(layers.Concat, inputs=[build.last, bits]).gemm(7)
    chosen = [x.name for x in build.layers if not seed or build.rng.random() < 0.25]
    names = build.rng.permutation(sorted({*chosen, view, build.last})).tolist()
    outputs = [Output(f"of {name}", name) for name in names]
    return Network(build.input, build.layers, outputs=outputs, other_inputs=others), images


def enlarging(channels=3, pixels=None):
    """Pictures in, and each pixel twice as wide out, both NCHW."""
    taken = Input((channels, 4, 5), "float32" if pixels else "uint8", "NCHW", pixels)
    columns = np.arange(10) // 2 * channels
    gather = layers.Gather(np.arange(channels), np.arange(4) * 5 * channels, columns)
    return Network(taken, [gather], outputs=[Output("wide", "L1")])


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(np.asarray(found[name]), values, name, strict=True)
