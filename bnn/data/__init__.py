"""Images as people have them, streamed in the form that a network takes."""

from bnn.data.dataset import DataSet
from bnn.data.hints import Hints
from bnn.data.named import NAMES
from bnn.data.opening import open_data

__all__ = ["NAMES", "DataSet", "Hints", "open_data"]
