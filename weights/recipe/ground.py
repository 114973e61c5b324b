"""Cross-validates the ground-shadow boundary classifier by photo, then trains it on all photos.

    cd weights && python -m recipe.ground LALONDE vidshadow_weights/ground.json

Its features include the matte and the ground probability of the default weights, so retrain it when those change.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import cv2
import lightgbm
import numpy as np

from vidshadow.boundaries.candidates import Boundaries, find_boundaries
from vidshadow.boundaries.contours import add_ground_prior, split_contours
from vidshadow.boundaries.detector import LOGIT_BIAS, GroundBoundaryClassifier
from vidshadow.boundaries.features import (
    TEXTON_COUNT,
    compute_features,
    compute_guide_features,
    compute_texture_responses,
)
from vidshadow.config import Settings
from vidshadow.media.images import read_image
from vidshadow.pipeline.loop import FrameLoop

FOLD_COUNT = 5
LABEL_TOLERANCE_PIXELS, MATCH_TOLERANCE_PIXELS = 2, 3
COMMON_PARAMETERS = {"objective": "binary", "num_leaves": 16, "verbose": -1, "deterministic": True, "num_threads": 1}
PAPER_PARAMETERS = COMMON_PARAMETERS | {"learning_rate": 0.3}
REGULARIZED_PARAMETERS = COMMON_PARAMETERS | {
    "learning_rate": 0.06,
    "min_data_in_leaf": 100,
    "feature_fraction": 0.5,
    "lambda_l2": 20,
}


@dataclass(frozen=True)
class BoundarySample:
    """One photo with its candidate boundaries."""

    rgb: np.ndarray
    true_lines: np.ndarray
    """(H, W) uint8, nonzero on the labeled shadow boundaries."""
    boundaries: Boundaries
    adjacent_pairs: np.ndarray
    is_shadow: np.ndarray
    guide_features: np.ndarray


def compute_distance_map(lines: np.ndarray) -> np.ndarray:
    return cv2.distanceTransform((lines == 0).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)


def load_sample(path: Path, loop: FrameLoop) -> BoundarySample:
    still = read_image(path)
    rgb, true_lines = still.to_rgb_array().copy(), cv2.imread(str(path.parents[1] / "boundary" / f"{path.stem}.png"), 0)
    (result,) = loop.iter_results([still])
    matte = still.orientation.to_display(result.matte) / np.float32(255)
    boundaries = find_boundaries(rgb)
    x, y = boundaries.points.T
    is_shadow = boundaries.average_per_boundary(compute_distance_map(true_lines)[y, x] <= LABEL_TOLERANCE_PIXELS) >= 0.5
    guide_features = compute_guide_features(rgb, boundaries, matte, result.estimate.get_ground_probability())
    return BoundarySample(rgb, true_lines, boundaries, boundaries.find_adjacent_pairs(), is_shadow, guide_features)


def cluster_textons(samples: list[BoundarySample]) -> np.ndarray:
    gray_images = (cv2.cvtColor(sample.rgb / np.float32(255), cv2.COLOR_RGB2GRAY) for sample in samples)
    responses = np.concatenate([compute_texture_responses(gray)[::16, ::16].reshape(-1, 6) for gray in gray_images])
    cv2.setRNGSeed(0)
    return cv2.kmeans(responses, TEXTON_COUNT, None, (cv2.TERM_CRITERIA_MAX_ITER, 20, 0), 1, cv2.KMEANS_PP_CENTERS)[2]


def train_classifiers(
    samples: list[BoundarySample], rng: np.random.Generator
) -> tuple[lightgbm.Booster, GroundBoundaryClassifier, float]:
    """Return the paper's 20 trees on balanced classes, our classifier, and the prior log odds of shadow."""
    textons = cluster_textons(samples)
    features = np.concatenate([compute_features(sample.rgb, sample.boundaries, textons) for sample in samples])
    all_features = np.hstack([features, np.concatenate([sample.guide_features for sample in samples])])
    labels = np.concatenate([sample.is_shadow for sample in samples])
    negative_indices = rng.choice(np.flatnonzero(~labels), labels.sum(), replace=False)
    balanced_indices = np.concatenate([np.flatnonzero(labels), negative_indices])
    balanced_dataset = lightgbm.Dataset(features[balanced_indices], labels[balanced_indices])
    paper_trees = lightgbm.train(PAPER_PARAMETERS, balanced_dataset, 20)
    trees = lightgbm.train(REGULARIZED_PARAMETERS, lightgbm.Dataset(all_features, labels), 150)
    return paper_trees, GroundBoundaryClassifier(textons, trees), np.log(labels.mean() / (1 - labels.mean()))


def count_hits(sample: BoundarySample, selected: np.ndarray) -> np.ndarray:
    """Return (4, 2) hits and totals: of shadow boundaries, other boundaries, predicted pixels and true pixels."""
    lines = sample.boundaries.draw_lines(selected)
    is_precise = compute_distance_map(sample.true_lines)[lines > 0] <= MATCH_TOLERANCE_PIXELS
    is_recalled = compute_distance_map(lines)[sample.true_lines > 0] <= MATCH_TOLERANCE_PIXELS
    groups = selected[sample.is_shadow], ~selected[~sample.is_shadow], is_precise, is_recalled
    return np.array([(hits.sum(), len(hits)) for hits in groups])


def cross_validate(samples: list[BoundarySample], rng: np.random.Generator) -> None:
    """Print the balanced accuracy and the F-measure of each stage of the method."""
    totals = {}
    for fold in range(FOLD_COUNT):
        training_samples = [sample for index, sample in enumerate(samples) if index % FOLD_COUNT != fold]
        paper_trees, classifier, prior = train_classifiers(training_samples, rng)
        for sample in samples[fold::FOLD_COUNT]:
            features = compute_features(sample.rgb, sample.boundaries, classifier.textons)
            paper_logits = paper_trees.predict(features, raw_score=True)
            logits = classifier.predict_logits(np.hstack([features, sample.guide_features]))
            crf_logits = {
                "CRF": paper_logits,
                "CRF and ground": add_ground_prior(paper_logits, sample.guide_features[:, 0]),
                "with the matte, balanced prior": logits - prior,
                "with the matte, as shipped": logits + LOGIT_BIAS,
            }
            stages = {"all candidates": np.ones_like(sample.is_shadow), "trees": paper_logits > 0}
            stages |= {
                name: split_contours(unary, features, sample.adjacent_pairs) for name, unary in crf_logits.items()
            }
            for name, selected in stages.items():
                totals[name] = totals.get(name, 0) + count_hits(sample, selected)
    for name, total in totals.items():
        shadow_accuracy, other_accuracy, precision, recall = total[:, 0] / total[:, 1]
        accuracy, f_measure = (shadow_accuracy + other_accuracy) / 2, 2 * precision * recall / (precision + recall)
        print(f"{name}: accuracy {accuracy:.1%}, F {f_measure:.3f} (precision {precision:.2f}, recall {recall:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path, help="a directory with photo/ and boundary/")
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--no-validation", action="store_true", help="skip the cross-validation")
    options = parser.parse_args()
    with FrameLoop(Settings(backend="cpu")) as loop:
        loop.needs_matte = True
        samples = [load_sample(path, loop) for path in sorted((options.dataset / "photo").iterdir())]
    rng = np.random.default_rng(0)
    if not options.no_validation:
        cross_validate(samples, rng)
    train_classifiers(samples, rng)[1].save(options.output)


if __name__ == "__main__":
    main()
