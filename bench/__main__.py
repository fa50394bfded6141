"""`python -m bench` is `rapt bench`."""

import sys

from rapt._cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
