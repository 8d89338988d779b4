import numpy as np
import pytest

import headrace
from headrace.ops.random.index_shuffle import index_shuffle


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_is_refused(index):
    """Its walk might never come back into range, so TensorFlow is not asked."""
    with pytest.raises(headrace.InvalidArgumentError, match="max_index"):
        index_shuffle(np.array(index), np.arange(3), np.array(4), rounds=4)
