"""Check that every placement of a shipped model gives exactly the reference's scores.

python scripts/check_placements.py fashion fashion-mnist [LIMIT]
"""

import sys

import numpy as np
from tabulate import tabulate

import bnn
from bnn import reference
from bnn.data import open_data
from bnn.profiles import PROFILES


def main(model: str, source: str, limit: str | None = None) -> None:
    nets = {"cpu": bnn.load(f"{model}_cpu"), "hybrid": bnn.load(f"{model}_hybrid", fall_back=False)}
    for profile in PROFILES:
        nets[profile] = bnn.load(f"{model}_xyz", "gpu", profile, kernel="popcount")
    nets["XYZ, default kernels"] = bnn.load(f"{model}_xyz", "gpu")
    nets["XYZ, batch 64"] = bnn.load(f"{model}_xyz", "gpu", batch=64)
    network = nets["cpu"].network
    data = open_data(source, network)
    images = data.head(int(limit or len(data)))
    expected = reference.scores(network, images)
    wrong = {
        name: np.any(net.predict(images) != expected, axis=1).sum() for name, net in nets.items()
    }
    print(tabulate(wrong.items(), [model, f"images of {len(images):,} that differ"]))
    sys.exit(int(any(wrong.values())))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
