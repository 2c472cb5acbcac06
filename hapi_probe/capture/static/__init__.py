"""The back ends for static programs, whose tensors exist only if a run fetches them."""

from hapi_probe.capture.static.model import ModelBackend as model_backend
from hapi_probe.capture.static.program import ProgramBackend

__all__ = ["ProgramBackend", "model_backend"]
