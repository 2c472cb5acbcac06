"""`python -m hapi_probe` is the `hapi-probe` command."""

from hapi_probe.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
