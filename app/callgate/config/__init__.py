"""The configuration file: its schema, and loading it with errors that name the place, the cause and the fix."""

from callgate.config.faults import ConfigError
from callgate.config.load import load_config
from callgate.config.schema import Config

__all__ = ["Config", "ConfigError", "load_config"]
