"""The training rules, which name the cause when a run trains and does not learn."""
