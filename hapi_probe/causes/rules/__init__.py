"""The training rules. Each is a class, and one line in `RULES` of `causes/finder.py`."""
