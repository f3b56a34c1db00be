"""``python -m condensation``."""

import sys

from condensation._cli import main

if __name__ == "__main__":
    sys.exit(main())
