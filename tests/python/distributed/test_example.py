import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[3] / "examples/tensor_parallel_training.py"


@pytest.mark.slow
def test_the_tensor_parallel_example_learns(device):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    ranks = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", EXAMPLE]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            output = torchrun.communicate(timeout=240)[0]
        finally:
            torchrun.terminate()  # unlike a kill, this lets it stop its workers
    assert torchrun.returncode == 0

    lines = re.findall(r"cross-entropy (\S+)  entropy (\S+)  KL (\S+)", output)
    first, last = ([float(number) for number in lines[index]] for index in (0, -1))
    # Flat over the 250 real tokens; with the padding it would be 5.545.
    assert first[1:] == [pytest.approx(math.log(250), abs=0.005), 0]
    cross_entropy, entropy, kl = last
    assert math.log(2) < cross_entropy < 1
    assert math.log(2) < entropy < 1
    assert kl == pytest.approx(math.log(250) - entropy, abs=0.05)
