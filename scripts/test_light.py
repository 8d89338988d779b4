"""Run the tests that need no TensorFlow, on this Python, which TensorFlow may not support yet."""

import sys

import environment

TESTS = (
    "tests/guest",
    "tests/graph/test_opdef.py",
    "tests/ir",
    "tests/cpu",
    "tests/cache/test_folder.py",
    "tests/cache/test_linker.py",
    "tests/test_public_interface.py",
)

if __name__ == "__main__":
    name = ".venv-{}.{}".format(*sys.version_info)
    python = environment.prepare(name, also=["hypothesis", "pytest"])
    sys.exit(environment.run(python, "-m", "pytest", *TESTS, *sys.argv[1:]))
