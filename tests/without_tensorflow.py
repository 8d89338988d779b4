"""A plugin that skips each test, module and folder that imports TensorFlow or JAX."""

import sys

import pytest


class _Skipper:
    def find_spec(self, name, path, target=None):
        if name in ("tensorflow", "keras", "jax"):
            pytest.skip(f"it needs {name}", allow_module_level=True)


sys.meta_path.insert(0, _Skipper())
