import sys

import pytest

import headrace
from headrace.ops.images import jpeg


def test_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(headrace.UnimplementedError, match=r"headrace\[image\]"):
        jpeg.decode(b"\xff\xd8\xff", 3, jpeg.Options())
