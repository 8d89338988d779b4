import shutil

import pytest
from formats.samples import save_tf1_model, save_tf2_model


@pytest.fixture(scope="session")
def original_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_tf1_model(folder / "tf1")
    save_tf2_model(folder / "tf2")
    return folder


@pytest.fixture
def tf1_model(original_models, tmp_path):
    return shutil.copytree(original_models / "tf1", tmp_path / "a modèle [1]")


@pytest.fixture
def tf2_model(original_models, tmp_path):
    return shutil.copytree(original_models / "tf2", tmp_path / "tf2")
