"""Reproduces S3R-Net's loss ablation on the directories that srd.py creates. Run it again to resume.

python benchmarks/ablation.py SRD_DIRECTORY RUN_DIRECTORY
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from vidshadow.config import Settings
from vidshadow.evaluation.evaluate import evaluate_pairs
from vidshadow.evaluation.image_metrics import compute_image_scores
from vidshadow.media.images import read_image
from vidshadow.models.weights import find_weights, load_generator
from vidshadow.training.batch import uint8_to_tensor
from vidshadow.training.datasets import find_pairs
from vidshadow.training.recipe import Recipe
from vidshadow.training.train import train

STEP_COUNT = 400
BASE_LOSSES = ("adversarial", "output_similarity")
LOSSES_BY_VARIANT = {
    "all terms": (*BASE_LOSSES, "shadow_free_region", "identity", "perceptual", "feature"),
    "unify and adapt": BASE_LOSSES,
    "with region": (*BASE_LOSSES, "shadow_free_region"),
    "with identity": (*BASE_LOSSES, "identity"),
    "with both": (*BASE_LOSSES, "shadow_free_region", "identity"),
}

data_directory, run_directory = map(Path, sys.argv[1:])
recipe = Recipe.read(Path(__file__).parents[1] / "weights/recipe/s3r.toml")
pair_paths = find_pairs(data_directory / "test")
pairs = [
    [cv2.resize(read_image(path).to_rgb_array(), recipe.size, interpolation=cv2.INTER_AREA) for path in paths]
    for paths in pair_paths
]


def print_metrics(name, remove_shadow):
    """Score the generator's own output at the training size. SRD has no masks, so Otsu's threshold gives them."""
    lab_errors, shadow_masks, psnrs = [], [], []
    for image, target in pairs:
        output = remove_shadow(image)
        output_lab, target_lab = (cv2.cvtColor(rgb / np.float32(255), cv2.COLOR_RGB2Lab) for rgb in (output, target))
        lab_errors.append(np.abs(output_lab - target_lab).sum(2))
        shadow_masks.append(cv2.threshold(cv2.subtract(target, image)[..., 1], 0, 1, cv2.THRESH_OTSU)[1] > 0)
        psnrs.append(compute_image_scores(output, target)["psnr"])
    error, shadow = np.array(lab_errors), np.array(shadow_masks)
    metrics = f"all {error.mean():.2f}, shadow {error[shadow].mean():.2f}, lit {error[~shadow].mean():.2f}"
    print(f"{name}: {metrics}; {np.mean(psnrs):.2f} dB", flush=True)


@torch.no_grad()
def translate_image(generator, image):
    output = generator.translate_rgb(uint8_to_tensor(torch.from_numpy(image[None])))[0]
    return (output.permute(1, 2, 0).clamp(0, 1) * 255).round().byte().numpy()


print_metrics("untouched", lambda image: image)
print_metrics("shipped", partial(translate_image, load_generator(find_weights("s3r"))))
residual_psnr = evaluate_pairs("", pair_paths, Settings(weights="s3r")).scores["psnr"]
print(f"shipped, as a residual: {residual_psnr:.2f} dB", flush=True)
for name, losses in LOSSES_BY_VARIANT.items():
    variant = replace(recipe, steps=STEP_COUNT, loss_weights={loss: recipe.loss_weights[loss] for loss in losses})
    weights = train(data_directory / "train", run_directory / name, variant, None, None, None)
    print_metrics(name, partial(translate_image, load_generator(weights)))
