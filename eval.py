"""The same as `sut eval`."""

import sys

from sut.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
