"""`python -m jitalloc` is the `jitalloc` command."""

import sys

from jitalloc.cli import main

if __name__ == "__main__":
    sys.exit(main())
