"""Builds `callgate-client` from the same package as `callgate`.

The two distributions differ only in what they depend on. With the same files in both, installing one over the other
leaves a whole package.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludePackage(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        is_sdist = (root / "PKG-INFO").exists()  # which has its own copy, as there is no repository around it
        package = root / "callgate" if is_sdist else root.parents[1] / "app" / "callgate"
        build_data["force_include"][str(package)] = "callgate"
