"""`python -m deltafin` is the `deltafin` command."""

from deltafin.commands import main

if __name__ == "__main__":
    main()
