import numpy as np
import tensorflow as tf
from saved_models import floats, save

import headrace
from headrace.artifact.cache import keys


def test_two_installations_share_no_entry_that_holds_objects(tmp_path, cache_folder, monkeypatch):
    """One's pickles may name classes that the other lacks."""
    table = tf.Variable(np.ones((512, 512), np.float32))
    path = save(tmp_path, [table], serving_default=(lambda x: x @ table, {"x": floats(1, 512)}))

    def kinds_added():
        before = set(cache_folder.glob("*/*-*"))
        headrace.load(path)(x=np.ones((1, 512)))
        return {x.name.partition("-")[0] for x in set(cache_folder.glob("*/*-*")) - before}

    first = kinds_added()
    assert first >= {"file", "match"}
    assert not kinds_added()
    monkeypatch.setattr(keys, "_libraries", lambda: "others")
    assert kinds_added() == first - {"file"}
