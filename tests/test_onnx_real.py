"""Other people's exported networks give their own runtimes' answers on every row."""

import numpy as np
import pytest

import bnn
from bnn.data import open_data
from bnn.data.named import DEBIAN_FASHION
from bnn.network import PixelScale
from bnn.onnx import import_model

DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
MODELS = [
    *("hepbnn_fashion", "hepbnn_cudatest", "larq_gtsrb_30", "hls4ml_bnn_fc_1layer"),
    *("brevitas_cnv_light_cifar10_w1a1", "finn_tfc_w1a1", "finn_tfc_w1a1_streamlined"),
    *("qonnx_tfc_1w1a", "qonnx_tfc_1w2a", "qonnx_tfc_2w2a", "qonnx_unsw_nb15_w2a2"),
]


def matching_scores(network, images, expected, device):
    with bnn.load(network, device, fall_back=False) as net:
        scores = net.predict(images)
    np.testing.assert_allclose(scores, expected["outputs"], rtol=0, atol=1e-4)
    return scores


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_every_row_matches(test_data, name, device):
    folder = test_data / "models" / name
    expected = np.load(folder / "expected.npz")
    matching_scores(import_model(folder / "model.onnx.gz"), expected["inputs"], expected, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "accuracy"), [("fashion", 0.8590), ("cifar10", 0.7511)])
def test_the_original_networks_keep_their_accuracy(test_data, name, accuracy, device):
    if name == "fashion" and not DEBIAN_FASHION.is_dir():
        pytest.skip("Debian's dataset-fashion-mnist isn't installed")
    folder = test_data / "models" / f"bnn_on_gpu_{name}"
    network = import_model(folder / "model.onnx.gz", pixels=PixelScale(0, 255))
    values = network.taking_bytes().values
    assert all(values[layer.name].kind != "float" for layer in network.layers[:19])
    data = open_data(
        DEBIAN_FASHION if name == "fashion" else test_data / "cifar10-test.npz", network
    )
    scores = matching_scores(
        network, data.head(len(data)), np.load(folder / "expected.npz"), device
    )
    assert data.accuracy(scores) == accuracy
