"""A spec's kernel as OpenCL C. This needs no driver."""

from typing import Any

from bnn.kernels.gpu.profiled import kernel_body
from bnn.kernels.gpu.specs import ADDRESS_COUNT, Arguments, Spec, entry_name
from bnn.kernels.opencl import primitives
from bnn.kernels.opencl.code import ADDRESS, INT, Code, Value
from bnn.kernels.opencl.translation import inline

OFFSET_UNIT = 256  # bytes


def _taken_addresses(spec: Spec) -> list[str]:
    """Those of `Arguments` that a kernel has use for. Drivers spend time on every buffer."""
    epilogue = spec.epilogue
    stored = {"value": epilogue.value, "bits": epilogue.bits}
    others = (f"input_{at + 1}" for at in range(len(epilogue.others)))
    return ["source", *(name for name in stored if stored[name]), *others, "tables"]


def kernel_source(spec: Spec) -> str:
    """It takes a buffer for each operand and the tables, the counts, and an offset into each buffer.

    A driver may move a buffer between launches, so only the kernel can know an address.
    """
    addresses, counts = _taken_addresses(spec), Arguments._fields[ADDRESS_COUNT:]
    parameters = [f"address {'restrict ' * (name == 'tables')}{name}_buffer" for name in addresses]
    parameters += [f"int {name}" for name in counts]
    parameters += [f"uint {name}_offset" for name in addresses]
    code = Code()
    call: dict[str, Any] = {name: Value(name, INT) for name in counts}
    for name in addresses:
        place = f"{name}_buffer + (size_t){name}_offset * {OFFSET_UNIT}"
        call[name] = code.computed(place, ADDRESS, name)
    inline(code, primitives.device_function(kernel_body(spec)), [Arguments(**call)])
    head = f"__kernel void {entry_name(spec)}({', '.join(parameters)})"
    return "\n".join([primitives.PRELUDE, f"{head} {{", *code.lines, "}\n"])
