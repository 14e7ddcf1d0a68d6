import sys

from callgate.installation import ServerNotInstalled, require_server


def main() -> None:
    try:
        require_server()
    except ServerNotInstalled as error:
        sys.exit(str(error))
    from callgate import cli

    cli.main()


if __name__ == "__main__":
    main()
