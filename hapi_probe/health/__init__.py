"""Health rules, which read step records and need no Paddle."""
