"""What this Python and this system lack, and the marks of the tests that need it."""

import sys

import pytest

WINDOWS = sys.platform == "win32"
FORKS = sys.platform == "linux"
# By the version, so that a zarr which is missing where it is required fails the tests.
HAS_ZARR = sys.version_info >= (3, 11)
if HAS_ZARR:
    import zarr
else:
    zarr = None

needs_zarr = pytest.mark.skipif(not HAS_ZARR, reason="zarr 3 needs Python 3.11")
needs_fork = pytest.mark.skipif(not FORKS, reason="needs a fork, which is used only on Linux")
needs_workers = pytest.mark.skipif(
    not FORKS, reason="Paddle forks a DataLoader's workers only on Linux"
)
needs_links = pytest.mark.skipif(WINDOWS, reason="Windows lets few users make symbolic links")
