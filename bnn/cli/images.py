"""Which images a command works on."""

from pathlib import Path

from bnn.config import Config
from bnn.data import DataSet, open_data
from bnn.errors import DataError, notices


def open_images(
    config: Config, data: str | None, limit: int | None = None, labels: Path | None = None
) -> DataSet:
    """Open what --data names, else the config's data, else random images."""
    if data is not None:
        return open_data(data, config.network, limit, labels)
    if config.data is None:
        notices.warning("No data was named, so the images are random; choose some with --data.")
        return open_data("random", config.network, limit, labels)
    try:
        return open_data(config.data, config.network, limit, labels, prefer_sample=True)
    except DataError as error:
        raise DataError(f"{config.data_origin}: {error}") from None
