"""Networks built in Python take what `model.yaml` takes, and refuse the rest by name."""

import cases
import numpy as np
import pytest

from bnn import Input, ModelError, Network, layers

WEIGHTS = np.ones((2, 3, 3, 1))


def test_sizes_may_be_one_number_or_a_list():
    conv = layers.Conv(WEIGHTS, stride=2, padding=[1, np.int64(2)], inputs="input")
    network = Network(Input([8, 8, 1]), [conv, layers.MaxPool(2, [1, 1])])
    assert (conv.stride, conv.padding) == ((2, 2), (1, 2, 1, 2))
    assert network.values["L2"].shape == (3, 4, 2)
    cases.check(network, np.ones((1, 8, 8, 1), np.uint8), cases.everywhere(network))


@pytest.mark.parametrize("stride", [(1.0, 1.0), (1, 1, 1), "same", (), [[1, 1]]])
def test_other_sizes_are_refused(stride):
    with pytest.raises(ModelError, match="stride must be 1 to 2 whole numbers"):
        layers.Conv(WEIGHTS, stride=stride)


@pytest.mark.parametrize("option", [{"layout": "nchw"}, {"dtype": "float64"}, {"dtype": np.uint8}])
def test_an_input_is_spelled_exactly(option):
    with pytest.raises(ModelError, match=f"the input's {next(iter(option))} must be"):
        Input((2, 4, 4), **option)


def test_a_global_pool_may_be_wider_than_any_other_window():
    network, images = cases.Builder(0, (1, 5000, 2)).add(layers.GlobalAvgPool).done()
    cases.check(network, images, cases.everywhere(network))
