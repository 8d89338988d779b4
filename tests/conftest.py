import os
import sys

import pytest

from headrace.artifact.cache import keys
from headrace.runtime import warm_up

# The oracle is TensorFlow's own kernels. On some processors it would take oneDNN's by default.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("it needs what only POSIX systems have")


@pytest.fixture(autouse=True, scope="session")
def _no_cache_of_the_users():
    os.environ["HEADRACE_CACHE"] = "off"
    keys.environment()  # or the first test's cache would have one entry more


@pytest.fixture(autouse=True, scope="session")
def _no_choice_by_the_clock():
    warm_up.PATIENCE_SECONDS = 600


@pytest.fixture(autouse=True)
def cache_folder(request, tmp_path_factory, monkeypatch):
    """Each test has a cache of its own, apart from the op tests, which have none."""
    if request.path.parent.name == "ops":
        return None
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HEADRACE_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def _no_seed_left_behind():
    """Seeding Keras seeds all of TensorFlow, and would reach a later test's unseeded ops."""
    yield
    context = sys.modules.get("tensorflow.python.eager.context")
    if context and context.global_seed() is not None:
        context.set_global_seed(None)
