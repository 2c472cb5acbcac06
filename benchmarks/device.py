"""The operators and the memory that recording costs a device, counted on the tests' plug-in.

python -m benchmarks.device
"""

from __future__ import annotations

import tempfile

from tests.device import plugin


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = plugin.build(folder) | {"FLAGS_free_idle_chunk": "1"}
        print(plugin.run_scenario("figures", "counting", "costs", **settings), end="")


if __name__ == "__main__":
    main()
