"""The `bnn` command."""

import sys


def main() -> None:
    try:
        from bnn import cli
    except KeyboardInterrupt:  # Ctrl-C came before the command line could handle it
        sys.exit(130)
    cli.main()


if __name__ == "__main__":
    main()
