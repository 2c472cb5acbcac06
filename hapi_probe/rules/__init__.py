"""The rules, which turn plain facts about a run into findings. Nothing here imports Paddle.

- `base.py` has `Rule`, and says how to add one. Start there.
- `facts/` has all that a rule can read.
- `network/`, `loop/`, `labels/`, `data/` and `values/` have one file for each code.
- `runner.py` gives the facts to the rules, and decides which findings the user sees.
- `catalog.py` finds the rules, and makes `hapi-probe explain` and the docs' table from them.
"""
