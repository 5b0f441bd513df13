"""`python -m opbuild`."""

from opbuild.cli import main

if __name__ == "__main__":
    main()
