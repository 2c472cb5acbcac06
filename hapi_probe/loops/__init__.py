"""The ways that people run a model, each turned into a session's passes and steps."""
