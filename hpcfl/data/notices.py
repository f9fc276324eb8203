"""What the user is told while data is prepared. It goes to stderr, apart from any result."""

import sys


def tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
