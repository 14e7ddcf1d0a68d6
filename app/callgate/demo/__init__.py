"""Tools to try the gateway with, and a tour of its promises."""

from pathlib import Path

CONFIG = Path(__file__).with_name("callgate.yaml")
