"""The CPU's float functions, over the whole range of float32."""

import cases
import numpy as np
import pytest
from test_cpu_kernels import target  # noqa: F401

import bnn
from bnn import layers, reference
from bnn.network import Input, Network

FUNCTIONS = layers.Sqrt, layers.Exp, layers.Log, layers.Tanh, layers.Erf, layers.Sigmoid
pytestmark = pytest.mark.usefixtures("target")


def both_results(chain, *rows):
    images = np.float32(rows).T[None, None]
    network = Network(Input(images.shape[1:], "float32"), chain)
    return bnn.load(network, "cpu").predict(images).ravel(), reference.scores(
        network, images
    ).ravel()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_functions_are_within_a_few_ulp(function):
    sizes = np.r_[0, np.geomspace(1e-45, 3.4e38, 20_000), np.linspace(0, 5, 50_000), 0:110:0.01]
    found, wanted = both_results([function()], np.r_[sizes, -sizes])
    # A sigmoid is 0 where its exponential overflows.
    least = 3e-39 if function is layers.Sigmoid else 2e-45
    np.testing.assert_allclose(found, wanted, rtol=3 * 2.0**-23, atol=least)


def quotients(*chain):
    """The layers, on infinities and NaN, which images may not hold."""
    halves = [layers.Gather([0], [0, 2, 4, 6], [k], inputs=("input",), name=f"{k}") for k in (0, 1)]
    divide = layers.Divide(inputs=("0", "1"), name="odd")
    return both_results([*halves, divide, *chain], [1, -1, 0, 1], [0, 0, 0, 1])


@pytest.mark.parametrize("function", [*FUNCTIONS, layers.ChannelMax, layers.ChannelMean])
def test_infinities_and_nan(function):
    np.testing.assert_allclose(*quotients(function()), rtol=1e-6)


@pytest.mark.parametrize("extreme", [layers.Maximum, layers.Minimum])
@pytest.mark.parametrize("inputs", [("odd", "0"), ("0", "odd")])
def test_nan_wins_on_either_side(extreme, inputs):
    np.testing.assert_array_equal(*quotients(extreme(inputs=inputs)))


@pytest.mark.parametrize("function", [layers.Tanh, layers.Erf, layers.Sigmoid])
def test_saturation_rises_steadily_to_one(function):
    found, _ = both_results([function()], np.linspace(2, 20, 100_000))
    assert (np.diff(found) >= 0).all()
    assert found[-1] == 1


@pytest.mark.parametrize("function", FUNCTIONS)
def test_verify_accepts_results_that_underflow_overflow_or_are_undefined(function):
    network = Network(Input((1,), "float32"), [function()])
    cases.check(network, np.float32([[-95], [0], [100]]), cases.everywhere(network))
