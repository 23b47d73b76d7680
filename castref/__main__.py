"""`python -m castref COMMAND`."""

from castref.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
