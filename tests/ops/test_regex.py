import re2
import tensorflow as tf

from headrace.ops.host_arrays import vector
from headrace.ops.strings import regex


def test_the_bindings_public_methods_serve_if_its_inner_ones_change(monkeypatch):
    class Public:
        def __init__(self, compiled):
            self.search, self.fullmatch = compiled.search, compiled.fullmatch
            self.groups = compiled.groups

    monkeypatch.setattr(regex, "compile_pattern", lambda pattern: Public(re2.compile(pattern)))
    texts, pattern = [b"", b"pq", b"pqq-p", b"-"], b"p(q)?|(unused here)"
    got = regex.static_replace(
        vector(texts), pattern=pattern, rewrite=rb"<\1>", replace_global=True
    )
    assert got.tolist() == tf.strings.regex_replace(texts, pattern, r"<\1>").numpy().tolist()
    matches = regex.static_full_match(vector(texts), pattern=pattern)
    assert matches.tolist() == [False, True, False, False]
