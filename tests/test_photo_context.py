import numpy as np
import pytest

from vidshadow.engine.photo_context import merge_contexts
from vidshadow.engine.state import OBJECT_CHANNEL, SHADOW_CHANNEL


def test_contexts_are_averaged_except_where_the_coarse_one_has_an_object():
    fine, coarse = np.full((1, 3, 12, 24), 4, np.float32), np.full((1, 3, 6, 12), -6, np.float32)
    coarse[0, OBJECT_CHANNEL, :, :4] = 3
    shadow_logits = merge_contexts(fine, coarse)[0, SHADOW_CHANNEL]
    assert shadow_logits.shape == (12, 24)
    assert shadow_logits[:, :8] == pytest.approx(-6) and shadow_logits[:, 12:] == pytest.approx(-1)
