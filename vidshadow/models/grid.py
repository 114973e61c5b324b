"""The tensor sizes that the networks and the engine share. Strides are in working pixels."""

import math

PATCH_SIZE = 16
"""The stride of the context, which has one vector per patch of the encoder."""

PLATE_STRIDE = 2
"""The stride of the plate and of the object mask."""

AFFINE_STRIDE = 4
"""The stride of the residual's depth and offset."""

KEYFRAME_STRIDE = 8
"""The stride of the key frame that is stored with the context."""

CONTEXT_CHANNELS = 49
"""The first three are the logits of shadow, ground and objects, and the last is that of paper."""

FEATURE_CHANNELS = 1152
"""Of the encoder's output: three layers' tokens."""

KEY_VALUE_SHAPE = 12, 768
"""The encoder's layer count, and the channels of one token's key and value together."""


def compute_working_size(aspect: float, patch_count: int) -> tuple[int, int]:
    """Return the width and height of about `patch_count` whole patches, for a width-to-height ratio of `aspect`."""
    rows = min(max(round(math.sqrt(patch_count / aspect)), 4), patch_count // 4)
    return round(patch_count / rows) * PATCH_SIZE, rows * PATCH_SIZE
