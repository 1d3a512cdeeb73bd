"""What the planner may ask of every kind of GPU, as they all run this package's kernels."""

from bnn import operations as ops
from bnn.kernels.device import Backend


class GpuBackend(Backend):
    operations: tuple[type, ...] = (
        *(ops.Dot, ops.MatMul, ops.Pool, ops.Map, ops.Softmax, ops.LayerNorm, ops.Copy),
        *(ops.Gather, ops.Lookup, ops.Interpolate, ops.ChannelPool),
    )
    floats = {"fp32": "float32", "fp16": "float16"}  # noqa: RUF012
    pools_after_stages = splits_pools = compares_bands = True
