"""Build the counting device, and run a scenario in a process of its own."""

import subprocess
import sys
from pathlib import Path

import paddle

from tests.support import child_environment


def build(folder):
    """Returns the environment variables under which Paddle loads it."""
    source = Path(__file__).with_name("counting_device.cc")
    flags = ["-std=c++17", "-shared", "-fPIC", "-I", paddle.sysconfig.get_include()]
    subprocess.run(["g++", *flags, source, "-o", Path(folder, "libcounting.so")], check=True)
    return {"CUSTOM_DEVICE_ROOT": str(folder), "FLAGS_use_stride_kernel": "0"}


def run_scenario(name, device, module="scenarios", **environment):
    """Returns what it printed."""
    command = [sys.executable, "-m", f"tests.device.{module}", name, device]
    done = subprocess.run(
        command, env=child_environment(**environment), capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
