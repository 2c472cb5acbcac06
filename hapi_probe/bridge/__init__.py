"""Every use of Paddle's private parts, and every difference between its versions."""
