import os
from pathlib import Path

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from bnn.scheduler.devices import gpu_problem

        if problem := gpu_problem():
            pytest.skip(f"no usable GPU: {problem}")


@pytest.fixture(scope="session")
def test_data():
    """The folder of outside data sets and models, which isn't part of the repository."""
    folder = os.environ.get("BNN_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("BNN_TEST_DATA doesn't name the folder of outside data")
    return Path(folder).resolve()
