import os
import shutil

import pytest


@pytest.fixture
def program():
    """Finds a program. Without it the test skips, but in CI it fails."""

    def find(*names):
        if path := next(filter(None, map(shutil.which, names)), None):
            return path
        reason = f"{names[0]} is not installed; see .ci/packages/report.txt"
        return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)

    return find
