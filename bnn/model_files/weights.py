"""weights.safetensors: each array is the tensor `<layer>.<field>`.

Binary weights are uint32 [out, words], a neuron's weights packed in one row, and their unpacked
shape is the tensor `<layer>.shape`. The metadata's checksum finds damage.
"""

import hashlib
import math
from pathlib import Path

import numpy as np
import safetensors.numpy

from bnn.errors import ModelError
from bnn.layers import Layer
from bnn.layers.keys import Array, Storage
from bnn.model_files.description import MAX_PARAMETERS, layer_keys
from bnn.network import Network
from bnn.packing import WORD_BITS, ceil_div, pack_bits, unpack_bits
from bnn.values import Value
from bnn.yaml_files import brief

MAX_BYTES = 4 * MAX_PARAMETERS + (1 << 24)  # float32 throughout, and the header
_DTYPES: dict[Storage, tuple[str, ...]] = {
    "binary": ("uint32",),
    "integer": ("int8",),
    "float": ("float32",),
    "number": ("int32", "float32"),
    "flag": ("bool",),
    "index": ("int32",),
}


def serialize(network: Network) -> bytes:
    tensors: dict[str, np.ndarray] = {}
    for layer in network.layers:
        keys = layer.Keys.model_validate(layer_keys(layer))
        for field, wanted in layer.arrays(keys, network.values[layer.inputs[0]].channels).items():
            array = getattr(layer, field)
            if wanted.storage == "binary":
                tensors[f"{layer.name}.shape"] = np.array(array.shape, np.int32)
                array = pack_bits(array.reshape(len(array), -1))
            tensors[f"{layer.name}.{field}"] = array
    # One key only: the library writes several in an order that changes from run to run.
    return safetensors.numpy.save(tensors, {"sha256": _checksum(tensors)})


def _checksum(tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype.name}\n".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


class StoredParameters:
    """The tensors of one file, handed out as layers ask for them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if not path.is_file():
            raise ModelError(
                f"{path} is missing; train the model, or time it untrained with --random-weights"
            )
        if path.stat().st_size > MAX_BYTES:
            raise ModelError(f"{path} is past the limit of {MAX_BYTES:,} bytes")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                checksum = (file.metadata() or {}).get("sha256")
                self._unread = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except OSError as error:
            raise ModelError(f"can't read {path}: {error}") from None
        except (safetensors.SafetensorError, TypeError, ValueError, AttributeError) as error:
            # The last three come from tensors that NumPy can't hold.
            raise ModelError(f"{path} is damaged ({error}); copy or save it again") from None
        if checksum is not None and checksum != _checksum(self._unread):
            raise ModelError(f"{path} is damaged (its checksum differs); copy or save it again")

    def arrays(self, name: str, wanted: dict[str, Array], source: str) -> dict[str, np.ndarray]:
        return {field: self._array(name, field, array) for field, array in wanted.items()}

    def made(self, layer: Layer, values: dict[str, Value]) -> None:
        """Stored arrays don't depend on the layers before them."""

    def check_all_read(self) -> None:
        if self._unread:
            raise self._misfit(f"has {brief(min(self._unread))}, which no layer uses")

    def _array(self, layer: str, field: str, wanted: Array) -> np.ndarray:
        name, dtypes = f"{layer}.{field}", _DTYPES[wanted.storage]
        if wanted.storage == "binary":
            if name in self._unread and self._unread[name].dtype != np.uint32:
                raise self._misfit(f"has {name} as {self._unread[name].dtype}, not packed bits")
            stored = self._take(f"{layer}.shape", ("int32",), (len(wanted.shape),)).tolist()
            if stored != list(wanted.shape):
                raise self._misfit(f"has {name} of shape {stored}, not {list(wanted.shape)}")
            count = math.prod(wanted.shape[1:])
            words = self._take(name, dtypes, (wanted.shape[0], ceil_div(count, WORD_BITS)))
            return unpack_bits(words, count).reshape(wanted.shape)
        array = self._take(name, dtypes, wanted.shape)
        low, high = wanted.range
        if wanted.storage == "integer" and not low <= array.min() <= array.max() <= high:
            raise self._misfit(f"has {name} outside the range {list(wanted.range)}")
        return array.view(np.uint8) != 0 if wanted.storage == "flag" else array

    def _take(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._unread:
            raise self._misfit(f"has no tensor {brief(name)}")
        tensor = self._unread.pop(name)
        if tensor.dtype.name not in dtypes or tensor.shape != shape:
            raise self._misfit(
                f"has {name} as {tensor.dtype} {list(tensor.shape)}, "
                f"not {' or '.join(dtypes)} {list(shape)}"
            )
        return tensor

    def _misfit(self, problem: str) -> ModelError:
        return ModelError(
            f"{self._path} {problem}; these weights belong to another architecture, so restore "
            "model.yaml, train again, or use --random-weights"
        )
