"""A config as data, and the limits of its settings."""

from dataclasses import dataclass, field
from pathlib import Path

from bnn.model_files import DESCRIPTION, WEIGHTS
from bnn.network import Network
from bnn.profiles import Placement

MAX_BATCH = 1 << 24
MAX_THREADS = 1024
SHIPPED_PREFIX = "shipped:"  # `model: shipped:fashion` holds wherever the package is installed


@dataclass(frozen=True)
class Config:
    """`data` is a data set's name or a path; `data_origin` is the file and line that gave it.

    `placed` is false until a config or an option has chosen the devices. `gpu_origins` has the
    file and line that first asks for each GPU. `path` is the file that it was read from.
    """

    network: Network
    placements: tuple[Placement, ...]
    data: str | None = None
    batch: int | None = None
    threads: int | None = None
    precision: str = "fp32"
    model_dir: Path | None = None
    data_origin: str = field(default="", compare=False)
    placed: bool = True
    gpu_origins: dict[str, str] = field(default_factory=dict, compare=False)
    path: Path | None = field(default=None, compare=False)

    @property
    def files(self) -> list[Path]:
        """The config's own file and its model's, where it has them."""
        model = [self.model_dir / DESCRIPTION, self.model_dir / WEIGHTS] if self.model_dir else []
        return [self.path, *model] if self.path else model

    @staticmethod
    def on_cpu(network: Network, model_dir: Path | None = None) -> "Config":
        """The config of a model that comes without one."""
        placements = (Placement(),) * len(network.layers)
        return Config(network, placements, model_dir=model_dir, placed=False)
