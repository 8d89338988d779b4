import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def _no_cache_of_the_users():
    os.environ["HEADRACE_CACHE"] = "off"


@pytest.fixture(autouse=True)
def cache_folder(request, tmp_path_factory, monkeypatch):
    """Each test has a cache of its own, apart from the op tests, which have none."""
    if request.path.parent.name == "ops":
        return None
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HEADRACE_CACHE", str(folder))
    return folder
