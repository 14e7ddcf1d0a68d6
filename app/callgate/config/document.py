"""Reading the YAML file."""

import re
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode

from callgate.config.faults import ConfigError, Source

_MAX_BYTES = 16 * 1024 * 1024
_QUOTED_VALUE = re.compile(r" with value .*|(?<=alias) .*|(?<=tag handle) .*", re.DOTALL)  # which may be a secret


class Numeral(str):
    """A number as it was written. Where text is meant, `1.10` and `007` must not become `1.1` and `7`."""

    value: int | float


class _Constructor(RoundTripConstructor):
    def construct_numeral(self, node: ScalarNode) -> Numeral:
        numeral, is_whole = Numeral(node.value), str(node.tag).endswith("int")
        numeral.value = int(self.construct_yaml_int(node)) if is_whole else float(self.construct_yaml_float(node))
        return numeral


for _tag in ("int", "float"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_numeral)
for _tag in ("str", "timestamp", "value"):  # in YAML 1.2, `2024-01-01` and `=` are text
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read(path: Path) -> Source:
    yaml = YAML()
    yaml.Constructor = _Constructor
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ConfigError([f"{path}: is over the limit of {_MAX_BYTES:,} bytes. Name the configuration with -c"])
        return Source(path, yaml.load(data))
    except OSError as error:
        raise ConfigError([f"{path}: cannot be read: {error.strerror}. Name the file with -c"]) from None
    except MarkedYAMLError as error:
        cause, line = _QUOTED_VALUE.sub("", str(error.problem)), error.problem_mark.line + 1
        raise ConfigError([f"{path}:{line}: is not valid YAML: {cause}. Check indentation and quotes"]) from None
    except YAMLError as error:
        raise ConfigError([f"{path}: is not text: {str(error).splitlines()[0]}. Save it as UTF-8"]) from None
    except (ValueError, OverflowError, LookupError, TypeError, RecursionError):
        cause = "nests too deeply, or has a value that does not fit its `!!` tag"
        raise ConfigError([f"{path}: is not valid YAML: it {cause}. Write plain values"]) from None
