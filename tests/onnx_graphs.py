"""Small ONNX graphs, written node by node, with onnxruntime as their judge."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from bnn import reference
from bnn.onnx import import_model, runtime

QONNX = "qonnx.custom_op.general"


def run(model, images, names=None):
    """onnxruntime's outputs, with every operator computed as it is written."""
    onnxruntime = runtime.onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(names, {model.graph.input[0].name: images})


def types(network):
    return " ".join(layer.type for layer in network.layers)


class Graph:
    """Each call adds a node, whose first input is the last result unless `of` names others.

    onnxruntime lacks QONNX's operators, so it judges a twin graph that spells them out.
    """

    def __init__(self, *shape, seed=0, batch="N", opset=13, dtype=np.float32, count=12):
        self.rng = np.random.default_rng(seed)
        self.declared, self.opset = [batch, *shape], opset
        count = count if batch == "N" else batch
        self.images = self.rng.integers(0 if dtype == np.uint8 else -3, 4, (count, *shape))
        self.images = self.images.astype(dtype)
        self.nodes, self.twin, self.constants = [], [], []
        self.last = "x"

    def _name(self, given):
        if isinstance(given, str):
            return given
        array = np.asarray(given)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def op(self, op, *rest, of=None, **attributes):
        inputs = [self._name(given) for given in ([self.last, *rest] if of is None else of)]
        self.last = f"{op}_{len(self.twin)}"
        self.nodes.append(helper.make_node(op, inputs, [self.last], self.last, **attributes))
        self.twin.append(self.nodes[-1])
        return self

    def qonnx(self, op, *rest, spelled, **attributes):
        inputs, count = [self._name(given) for given in (self.last, *rest)], len(self.nodes)
        spelled()
        node = helper.make_node(op, inputs, [self.last], self.last, domain=QONNX, **attributes)
        self.nodes[count:] = [node]
        return self

    def model(self, judged=False):
        dtype = helper.np_dtype_to_tensor_dtype(self.images.dtype)
        graph = helper.make_graph(
            self.twin if judged else self.nodes,
            "test",
            [helper.make_tensor_value_info("x", dtype, self.declared)],
            [helper.make_empty_tensor_value_info(self.last)],
            self.constants,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def values(self):
        """What the last node gives for the images."""
        return run(self.model(judged=True), self.images)[0] if self.twin else self.images

    def imported(self, **options):
        """Import the graph, and assert that it gives onnxruntime's scores."""
        network = import_model(self.model(), images=self.images[:2], **options)
        expected = self.values().astype(np.float32)
        found = reference.scores(network, self.images)
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-6)
        return network

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def signs(self, *shape):
        return self.rng.choice([-1.0, 1.0], shape)

    def conv(self, channels, size=(3, 3), weights=None, **attributes):
        depth = self.values().shape[1] // attributes.get("group", 1)
        return self.op("Conv", (weights or self.signs)(channels, depth, *size), **attributes)

    def dense(self, outputs, weights=None):
        return self.op("MatMul", (weights or self.signs)(self.values().shape[-1], outputs))

    def flatten(self):
        return self.op("Flatten")

    def pool(self, op="MaxPool", size=(2, 2), **attributes):
        return self.op(op, kernel_shape=size, **{"strides": size, **attributes})

    def batch_norm(self, scale=None):
        """Scales of both signs and zero, and means on values that occur, so that ties do too."""
        seen = np.moveaxis(self.values(), 1, -1)
        seen = seen.reshape(-1, seen.shape[-1])
        count = seen.shape[1]
        if scale is None:
            scale = self.rng.normal(size=count) * (self.rng.random(count) > 0.1)
        bias = self.rng.normal(size=count) * self.rng.integers(2, size=count) / 2
        mean = seen[self.rng.integers(len(seen), size=count), np.arange(count)]
        return self.op("BatchNormalization", scale * np.ones(count), bias, mean, seen.var(0) + 0.1)

    def compare(self, op="GreaterOrEqual", threshold=0.0):
        return self.op(op, threshold).op("Where", 1.0, -1.0)

    def larq_sign(self):
        return self.op("Sign").op("Add", 0.1).op("Sign")

    def bipolar_quant(self, scale=1.0):
        return self.qonnx("BipolarQuant", scale, spelled=lambda: self.compare().op("Mul", scale))

    def quant(self, bits, scale=0.5, signed=1, narrow=0, zero=0.0):
        low = narrow - 2 ** (bits - 1) if signed else 0
        high = 2 ** (bits - 1) - 1 if signed else 2**bits - 1 - narrow

        def spelled():
            self.op("Div", scale).op("Add", zero)
            if bits == 1 and signed:
                self.compare()
            else:
                self.op("Clip", float(low), float(high)).op("Round")
            self.op("Sub", zero).op("Mul", scale)

        options = {"signed": signed, "narrow": narrow, "rounding_mode": "ROUND"}
        return self.qonnx("Quant", scale, zero, float(bits), spelled=spelled, **options)

    def multi_threshold(self, thresholds, scale=1.0, bias=0.0, layout="NCHW"):
        thresholds, x = np.asarray(thresholds, np.float32), self.last
        ones = [1] * (self.values().ndim - 2) * (layout == "NCHW")

        def spelled():
            passed = [
                self.op("GreaterOrEqual", of=[x, column.reshape(-1, *ones)])
                .op("Cast", to=TensorProto.FLOAT)
                .last
                for column in thresholds.T
            ]
            self.op("Sum", of=passed).op("Mul", scale).op("Add", bias)

        options = {"out_scale": scale, "out_bias": bias, "data_layout": layout}
        return self.qonnx("MultiThreshold", thresholds, spelled=spelled, **options)

    def assign(self):
        """x[x >= 0] = 1, then x[x < 0] = -1."""
        for op, value in (("GreaterOrEqual", 1.0), ("Less", -1.0)):
            x = self.last
            self.op(op, 0.0).op("Where", value, x)
        return self

    def sign_or_one(self):
        """s = sign(x), then s[s == 0] = 1."""
        signs = self.op("Sign").last
        return self.op("Equal", 0.0).op("Where", 1.0, signs)

    def difference(self):
        """(x > 0) - (x <= 0)."""
        x = self.last
        sides = [
            self.op(op, of=[x, 0.0]).op("Cast", to=TensorProto.FLOAT).last
            for op in ("Greater", "LessOrEqual")
        ]
        return self.op("Sub", of=sides)


# Each binariser, and its answer at zero.
BINARISERS = {
    "Greater": (lambda g: g.compare("Greater"), -1),
    "GreaterOrEqual": (Graph.compare, 1),
    "Less": (lambda g: g.op("Less", 0.0).op("Where", -1.0, 1.0), 1),
    "Cast": (lambda g: g.op("Greater", 0.0).op("Cast", to=1).op("Mul", 2.0).op("Sub", 1.0), -1),
    "Sign, Add, Sign": (Graph.larq_sign, 1),
    "Sign, Sub, Sign": (lambda g: g.op("Sign").op("Sub", 0.5).op("Sign"), -1),
    "BipolarQuant": (Graph.bipolar_quant, 1),
    "Quant": (lambda g: g.quant(1, scale=1.0), 1),
    "MultiThreshold": (lambda g: g.multi_threshold([[0]], 2.0, -1.0), 1),
    "masked assignments": (Graph.assign, 1),
    "Sign, then zeros set": (Graph.sign_or_one, 1),
    "two comparisons": (Graph.difference, -1),
}
