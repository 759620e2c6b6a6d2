"""The same as `sut train`."""

import sys

from sut.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
