"""Static programs, in both of Paddle's IRs."""
