"""`type: python`: functions of a module, run in the worker's own process."""

from callgate.backends.python.backend import PythonBackend

__all__ = ["PythonBackend"]
