"""`callgate-client` installs this whole package, but not the packages that the server needs."""

from importlib.metadata import PackageNotFoundError, distribution


class ServerNotInstalled(ImportError):
    """The server or the `callgate` command was asked for where only the client is installed."""


def require_server() -> None:
    """Say what to install, before an import fails on whichever of the server's dependencies comes first."""
    try:
        distribution("callgate")
    except PackageNotFoundError:
        raise ServerNotInstalled(
            "Only Callgate's client is installed (callgate-client). For the server and the `callgate` command, install "
            "the distribution `callgate`: run `pip install .` in the root of Callgate's repository."
        ) from None
