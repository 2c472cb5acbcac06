import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

from tests.support import PADDLE_2, child_environment


def run_scenario(name, device, **environment):
    command = [sys.executable, "-m", "tests.device.scenarios", name, device]
    done = subprocess.run(
        command, env=child_environment(**environment), capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.fixture(scope="module")
def counting_device(tmp_path_factory):
    if PADDLE_2:
        pytest.skip("Paddle 2.6's wheel loads no custom device")
    if shutil.which("g++") is None:
        pytest.skip("building the counting device needs g++")
    folder = tmp_path_factory.mktemp("device")
    source = Path(__file__).with_name("counting_device.cc")
    flags = ["-std=c++17", "-shared", "-fPIC", "-I", paddle.sysconfig.get_include()]
    subprocess.run(["g++", *flags, source, "-o", folder / "libcounting.so"], check=True)
    return {"CUSTOM_DEVICE_ROOT": str(folder), "FLAGS_use_stride_kernel": "0"}


def test_unrecorded_steps_are_free_and_recorded_ones_synchronise_once(counting_device):
    run_scenario("counting", "counting", **counting_device)


def test_summaries_made_on_a_device_agree_with_numpy(counting_device):
    run_scenario("agreement", "counting", **counting_device)


@pytest.mark.skipif(not paddle.device.cuda.device_count(), reason="needs a GPU")
def test_summaries_made_on_a_gpu_agree_with_numpy():
    run_scenario("agreement", "gpu")
