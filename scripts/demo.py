"""Run the example model, after setting up .venv-demo, which has no TensorFlow, if need be."""

import sys

import environment

if __name__ == "__main__":
    python = environment.prepare(".venv-demo")
    sys.exit(environment.run(python, "examples/digits/classify.py"))
