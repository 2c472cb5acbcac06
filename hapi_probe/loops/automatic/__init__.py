"""A loop that is found by watching Paddle: `probe.attach()` and `hapi-probe run`."""
