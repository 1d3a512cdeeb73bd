"""The errors that users see, and the channel for notices."""

import logging

# The library never prints. Notices are warnings of this logger, which reach standard error.
notices = logging.getLogger("bnn")


class BnnError(Exception):
    """Bad input. The message names the place and the fix."""


class ConfigError(BnnError):
    """A config, or an option that overrides one, can't be used."""


class ModelError(BnnError):
    """A network, or the files that hold it, can't be used."""


class LayerError(ModelError):
    """One layer is at fault; `index` lets a reader of files name its line."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class OutputError(LayerError):
    """The same for one of the outputs."""


class TemperatureError(ModelError):
    """The temperature is at fault, so a reader of files names its line."""


class DataError(BnnError):
    """Images or labels can't be used."""


class DeviceError(BnnError):
    """A device that was asked for is missing, or can't do what was asked."""


class RunError(BnnError):
    """Good input failed while it ran."""


class OutOfMemoryError(RunError):
    """A GPU has no room for what was asked of it."""
