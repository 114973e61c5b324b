"""Migrates generator tensors from format 1 to format 2, without torch."""

from collections.abc import Mapping

import numpy as np

RENAMED_LAYERS = {
    "head.meaning.": "head.feature_projection.",
    "head.colour.": "head.color_embedding.",
    "light.stale.": "unet.keyframe_difference_conv.",
    "light.reference.": "unet.lit_weight_conv.",
    "light.tone8.": "unet.affine8.",
    "light.tone4.": "unet.affine4.",
    "light.retouch.": "unet.affine_refinement.",
    "light.": "unet.",
}
"""The first matching prefix applies."""

DISABLED_LOGIT = -12.0
ADDED_LAYERS = {
    "head.paper": ((1, 1152), DISABLED_LOGIT),
    "unet.object_head.from16": ((16, 96, 1, 1), 0.0),
    "unet.object_head.from8": ((16, 48, 1, 1), 0.0),
    "unet.object_head.from4": ((16, 32, 1, 1), 0.0),
    "unet.object_head.mix4": ((16, 16, 3, 3), 0.0),
    "unet.object_head.logit": ((1, 16, 1, 1), DISABLED_LOGIT),
    "unet.object_head.detail": ((1, 16, 3, 3), 0.0),
    "unet.object_head.suppression": ((1, 96, 1, 1), 0.0),
    "unet.reference_blend.query_key": ((32, 96, 1, 1), 0.0),
    "unet.reference_blend.hidden": ((24, 58, 1, 1), 0.0),
    "unet.reference_blend.weight_logits": ((4, 24, 1, 1), DISABLED_LOGIT),
}
"""The weight shape and bias of each layer that format 2 adds, in parameter order. Their weights are zero."""


def migrate_state_dict(architecture: str, state_dict: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a format 1 generator's tensors in format 2, with the added heads disabled so that its output is kept."""
    if architecture != "guided":
        return dict(state_dict)
    migrated = {migrate_key(key): tensor for key, tensor in state_dict.items()}
    for name, (shape, bias) in ADDED_LAYERS.items():
        migrated[f"{name}.weight"] = np.zeros(shape, np.float32)
        migrated[f"{name}.bias"] = np.full(shape[0], bias, np.float32)
    return migrated


def migrate_key(key: str) -> str:
    """Return the format 2 name of a format 1 tensor. No tensor changes its shape."""
    for old_prefix, new_prefix in RENAMED_LAYERS.items():
        if key.startswith(old_prefix):
            return new_prefix + key.removeprefix(old_prefix)
    return key
