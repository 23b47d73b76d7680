"""`python -m castref.generate`, which is `castref generate`."""

import sys

from castref.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["generate", *sys.argv[1:]]))
