"""Moves a synthetic hand shadow across printed pages and whiteboards at 720p, and scores the output.

    python benchmarks/documents.py [SHEET.png]

"ink" is the contrast between ink and paper in the umbra of the output, relative to the ground truth's.
"""

import sys

import cv2
import numpy as np
import synthetic_scenes

import vidshadow

SIZE, FRAME_COUNT = (1280, 720), 40
CLIPS = {
    "page, hard shadow": (synthetic_scenes.create_page(SIZE, 0), 1.5, (0.2, 0.21, 0.24)),
    "page, soft shadow": (synthetic_scenes.create_page(SIZE, 1), 7, (0.42, 0.4, 0.36)),
    "whiteboard, hard shadow": (synthetic_scenes.create_whiteboard(SIZE, 0), 2, (0.3, 0.3, 0.32)),
    "whiteboard, soft shadow": (synthetic_scenes.create_whiteboard(SIZE, 1), 6, (0.5, 0.5, 0.5)),
}
"""The lit image, the shadow's blur and the ambient light of each clip."""

sheet_rows = []
for name, (lit, blur, ambient) in CLIPS.items():
    lit_luma = synthetic_scenes.compute_luma(lit)
    ink_mask, paper_mask = lit_luma < 130, lit_luma > lit_luma.max() - 3
    for plate in (False, True):
        deshadower, rng = vidshadow.Deshadower(order="rgb", fps=15, plate=plate), np.random.default_rng(0)
        removal_ratios, contrast_ratios = [], []
        for index in range(FRAME_COUNT):
            position = 0.15 + 0.7 * index / FRAME_COUNT, 0.42 + 0.1 * np.sin(index / 5)
            shadow_mask = synthetic_scenes.create_hand_mask(SIZE, position, blur)
            truth = synthetic_scenes.add_noise(lit, rng)
            shaded = synthetic_scenes.apply_shadow(truth, shadow_mask, ambient)
            output = deshadower(shaded)
            removal_ratios.append(synthetic_scenes.compute_removal_ratio(shaded, output, truth, shadow_mask))
            if (ink_mask & (umbra_mask := shadow_mask > 0.8)).any():
                output_contrast, truth_contrast = (
                    luma[paper_mask & umbra_mask].mean() - luma[ink_mask & umbra_mask].mean()
                    for luma in map(synthetic_scenes.compute_luma, (output, truth))
                )
                contrast_ratios.append(output_contrast / truth_contrast)
            if index == FRAME_COUNT // 2 and not plate:
                sheet_rows.append(np.hstack([shaded, output]))
        scores = f"removed {np.mean(removal_ratios):.2f}, ink {np.mean(contrast_ratios):.2f}"
        print(f"{name}, plate {'on' if plate else 'off'}: {scores}")
if sys.argv[1:]:
    cv2.imwrite(sys.argv[1], np.vstack(sheet_rows)[..., ::-1])
