import os
import tarfile
from pathlib import Path

import pytest

ARCHIVE = os.environ.get("HEADRACE_TEXT_ANSWERS", Path(__file__).with_name("recorded.tar.xz"))


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """The model and the batches of answers that scripts/record_text_answers.py made."""
    folder = tmp_path_factory.mktemp("text")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder
