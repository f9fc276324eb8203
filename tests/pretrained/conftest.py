import functools

import pytest
from pretrained import tiny


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model of some kind. Tests leave it as it is."""
    return functools.cache(lambda kind: tiny.save(kind, tmp_path_factory.mktemp(kind)))
