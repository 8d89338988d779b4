import shutil

import pytest
from servers import save_model


@pytest.fixture(scope="session")
def publish(tmp_path_factory):
    """Puts a version into a folder. Odd versions add 1, and even ones 2."""
    models = [save_model(tmp_path_factory.mktemp("served"), offset) for offset in (2, 1)]

    def put(base, version):
        shutil.copytree(models[version % 2], base / "draft")
        return (base / "draft").rename(base / str(version))

    return put


@pytest.fixture(scope="session")
def _compiled_once(tmp_path_factory):
    return tmp_path_factory.mktemp("serving_cache")


@pytest.fixture(autouse=True)
def _shared_cache(cache_folder, _compiled_once, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE", str(_compiled_once))
