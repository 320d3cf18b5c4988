import subprocess
import sys

import numpy as np
import pytest

EVALUATION_SCRIPT = """
import resource, sys, numpy as np, oodlab
from torch import nn
network = nn.Sequential(nn.Flatten(), nn.Linear(3072, 256), nn.ReLU(), nn.Linear(256, 2))
data = np.random.default_rng(0).random((100, 32, 32, 3)), np.arange(100) % 2
for limit in (5000, 90_000):
    settings = {"size": 32, "mean": [0.5] * 3, "std": 0.25, "classes": ["a", "b"], "out": f"{sys.argv[1]}-{limit}"}
    overrides = ["detectors=[msp]", f"limit={limit}", "cache.max_gb=0"]
    oodlab.evaluate(network, data, sys.argv[1], **settings, overrides=overrides)
    print("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="assumes Linux's unit for ru_maxrss")
def test_peak_memory_grows_slower_than_image_data(tmp_path):
    images = np.broadcast_to(np.uint8(7), (90_000, 32, 32, 3))
    np.savez_compressed(path := tmp_path / "many.npz", images=images)
    output = subprocess.check_output([sys.executable, "-c", EVALUATION_SCRIPT, path], text=True)
    small_peak, large_peak = (int(line.split()[1]) for line in output.splitlines() if line.startswith("peak"))
    assert large_peak - small_peak < 0.7 * images.size
