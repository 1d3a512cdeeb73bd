"""Which images a command works on."""

from functools import partial
from pathlib import Path

from bnn.config import Config
from bnn.data import DataSet, Hints, open_data
from bnn.errors import DataError, notices


def open_images(
    config: Config,
    data: str | None,
    hints: Hints,
    limit: int | None = None,
    labels: Path | None = None,
) -> DataSet:
    """Open what --data names, else the config's data, else random images.

    They are for the data set's `network`, which may take them in another layout than the config's.
    """
    opened = partial(
        open_data, network=config.network, limit=limit, labels=labels, keep_planes=True, hints=hints
    )
    if data is not None:
        return opened(data)
    if config.data is None:
        noun = config.network.noun
        notices.warning("No data was named, so the %ss are random; choose some with --data.", noun)
        return opened("random")
    try:
        return opened(config.data, prefer_sample=True)
    except DataError as error:
        raise DataError(f"{config.data_origin}: {error}") from None
