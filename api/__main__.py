"""`python -m trivium`, for where the `trivium` command is not on the path."""

import sys

from trivium.cli import main

if __name__ == "__main__":
    sys.exit(main())
