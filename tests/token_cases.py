"""Seeded networks of embeddings, norms and products of two computed values."""

import numpy as np
from cases import Builder

from bnn import layers, reference
from bnn.network import INPUT, Input


def from_ids(seed, shape, channels, count=3, rows=300):
    build = Builder(seed, shape, count=count)
    build.input = Input(shape, "int32", range=(0, rows - 1))
    build.images = build.rng.integers(rows, size=build.images.shape, dtype=np.int32)
    build.images.flat[:2] = 0, rows - 1
    build.outputs[INPUT] = reference.input_values(build.input, build.images)
    return build.add(layers.Embedding, build.rng.normal(size=(rows, channels)))


def operand(build, source, channels, kind):
    """Bits, levels, sums or floats, computed from a layer of bits."""
    build.conv(channels, (1, 1), source=source)
    finish = {"bits": build.step, "levels": lambda: build.quantize(3, -2), "floats": build.scale}
    return finish.get(kind, lambda: build)().last


def attention(build, heads, depth, windows=1, kinds=("bits",) * 4, unsigned=(True, False)):
    """`kinds` are those of the queries, the keys, the weights of the values, and the values."""
    trunk, parts = build.last, {"groups": heads, "batches": windows}
    bits = build.step().last
    queries, keys, values = (operand(build, bits, heads * depth, kinds[at]) for at in (0, 1, 3))
    build.add(layers.MatMul, True, inputs=(queries, keys), **parts).scale()
    build.add(layers.Softmax, groups=heads)
    {"bits": build.step, "levels": build.quantize}.get(kinds[2], lambda: build)()
    unsigned = unsigned if kinds[2:] == ("bits", "bits") else False
    build.add(layers.MatMul, inputs=(build.last, values), unsigned=unsigned, **parts)
    build.step().conv(build.shape(trunk)[2], (1, 1)).scale()
    return build.add(layers.Add, inputs=(build.last, trunk)).add(layers.LayerNorm)


def binary_attention(
    tokens, heads, depth, width, windows=1, extras=(), flags=(0, 0, 1, 0), count=1
):
    """Attention as the fused kernel takes it. `flags` say which of its four inputs are unsigned."""
    build, keys = Builder(tokens, (windows, tokens, 8), "float32", count=count), heads * tokens
    bits, parts = build.step().last, {"groups": heads, "batches": windows}
    sizes = heads * np.array([depth, depth, width])
    if "split" in extras:
        whole, rows = operand(build, bits, sizes.sum(), "bits"), np.arange(windows) * tokens
        tables = rows * sizes.sum(), np.arange(tokens) * sizes.sum()
        ranges = np.split(np.arange(sizes.sum()), sizes.cumsum()[:2])
        operands = [build.add(layers.Gather, *tables, x, inputs=(whole,)).last for x in ranges]
    else:
        operands = [operand(build, bits, size, "bits") for size in sizes]
    build.add(layers.MatMul, True, inputs=operands[:2], unsigned=flags[:2], **parts)
    by_head = build.rng.normal(size=(2, heads)).repeat(tokens, axis=1)
    build.add(layers.Scale, by_head[0] / depth**0.5, by_head[1])
    if "bias" in extras:
        steps = (np.arange(windows) * tokens * keys, np.arange(tokens) * keys, np.arange(keys))
        build.flatten().scale().add(layers.Gather, *steps)
    if {"mask", "key mask"} & {*extras}:
        scores, pool = build.last, (1, 1) if "mask" in extras else (windows, tokens)
        build.conv(keys, (1, 1), source=bits).scale().add(layers.AvgPool, pool)
        build.add(layers.Add, inputs=(build.last, scores))
    if "softmax" in extras:
        build.add(layers.Softmax, groups=heads)
    seen = np.sort(build.outputs[build.last][0, 0, 0].reshape(heads, tokens))
    bounds = seen[:, tokens // 2] * (1.001 if extras else 1)  # floats would round either way
    build.add(layers.Step, bounds.repeat(tokens), np.arange(keys) // tokens == 1)
    build.add(layers.MatMul, inputs=(build.last, operands[2]), unsigned=flags[2:], **parts)
    if "shortcuts" in extras:
        build.scale().add(layers.Add, inputs=(build.last, operands[0]))
        build.add(layers.Multiply, inputs=(build.last, operands[1]))
    return build.done()


def banded(channels, count):
    """A GELU before a sign, as it imports: each bit changes twice as its sum rises, or less."""
    build = Builder(channels, (1, 5, 8), count=count).step().conv(channels, (1, 1)).quantize(2, -1)
    return build.add(layers.Prelu, -np.ones(channels)).step().done()


def every_kernel(count=3):
    """As few launches as can be, with heads and windows that fill neither words nor octets."""
    build, parts = from_ids(0, (6,), 3 * 35, count), {"groups": 3, "batches": 2}
    bits = build.step().last
    build.add(layers.MatMul, True, inputs=(bits, bits), unsigned=(True, False), **parts).scale()
    weights = build.add(layers.Softmax, groups=3).last
    return build.add(layers.MatMul, inputs=(weights, bits), **parts).add(layers.LayerNorm).done()


def random_case(seed, tiny=False, count=3):
    rng = np.random.default_rng([seed, 3])
    sizes = (1, 3, 8, 9) if tiny else (1, 3, 8, 31, 32, 33, 64, 70)
    windows, heads = map(int, rng.integers(1, 4, 2))
    tokens, depth, channels = map(int, rng.choice(sizes, 3))
    shape = [(windows * tokens,), (windows, tokens), (1, windows, tokens)][seed % 3]
    kinds = ("bits", "bits", "levels", "sums", "floats") if seed % 2 else ("bits",)
    build = from_ids(seed, shape, channels, count)
    build.add(layers.LayerNorm, 1e-3, seed % 4 > 0)
    flags = tuple(rng.random(2) < 0.5)
    attention(build, heads, depth, windows, tuple(map(str, rng.choice(kinds, 4))), flags)
    groups = build.pick([n for n in (1, 2, 3, 11) if channels % n == 0])
    return build.add(layers.Softmax, seed % 3 == 0, groups).done()
