"""Metrics of an image against its shadow-free ground truth. Images are (H, W, 3) uint8 RGB."""

import cv2
import numpy as np

from vidshadow.evaluation.metrics import PixelMeans, Scores, convert_to_lab, grow_mask

COMPARISON_SIZE = (256, 256)
MAX_PSNR = 100
CHROMA_BLUR_SIGMA = 2
EDGE_RADIUS = 4


def compute_image_scores(output: np.ndarray, truth: np.ndarray) -> Scores:
    """Return `psnr` and `lab_error` at `COMPARISON_SIZE`, as the shadow removal literature reports them."""
    output, truth = (cv2.resize(image, COMPARISON_SIZE, interpolation=cv2.INTER_AREA) for image in (output, truth))
    lab_error = float(compute_lab_error(output, truth).mean())
    return {"psnr": min(cv2.PSNR(output, truth), MAX_PSNR), "lab_error": lab_error}


def compute_lab_error(output: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the (H, W) absolute Lab difference, summed over the channels."""
    return np.abs(convert_to_lab(output) - convert_to_lab(truth)).sum(axis=2)


def compute_chroma_error(output: np.ndarray, truth: np.ndarray) -> float:
    """Return the mean distance in Lab's a and b. A blur suppresses pixel noise, so that stains dominate."""
    ab_difference = convert_to_lab(output)[..., 1:] - convert_to_lab(truth)[..., 1:]
    return float(np.linalg.norm(cv2.GaussianBlur(ab_difference, (0, 0), CHROMA_BLUR_SIGMA), axis=2).mean())


def fit_colors(truth: np.ndarray, source: np.ndarray, lit_mask: np.ndarray) -> np.ndarray:
    """Map each channel of `truth` by its least-squares line to `source` over `lit_mask`. This turns ISTD into ISTD+."""
    if not lit_mask.any():
        return truth
    x, y = truth[lit_mask].astype(np.float64), source[lit_mask].astype(np.float64)
    covariance, variance = ((x - x.mean(axis=0)) * y).mean(axis=0), x.var(axis=0)
    slope = np.divide(covariance, variance, out=np.ones(3), where=variance > 0)
    return _round_to_uint8((truth - x.mean(axis=0)) * slope + y.mean(axis=0))


def scale_exposure(truth: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Multiply each channel of `truth` by the median ratio of `reference` to it."""
    ratios = (reference + np.float32(1)) / (truth + np.float32(1))
    return _round_to_uint8(truth * np.median(ratios.reshape(-1, 3), axis=0))


def _round_to_uint8(values: np.ndarray) -> np.ndarray:
    return np.rint(values).clip(0, 255).astype(np.uint8)


class PairMetrics:
    """Accumulates the scores of a dataset. With `adjust`, the ground truth's exposure is corrected first."""

    def __init__(self, *, adjust: bool) -> None:
        self._adjust, self._region_means = adjust, PixelMeans()
        self._pair_scores: list[Scores] = []

    def add_pair(
        self, source: np.ndarray, output: np.ndarray, truth: np.ndarray, shadow_mask: np.ndarray | None
    ) -> tuple[Scores, np.ndarray]:
        """Return the scores of this pair, and the ground truth that `output` was compared with."""
        source_truth = truth
        if self._adjust and shadow_mask is not None:
            source_truth = truth = fit_colors(truth, source, ~shadow_mask)
        elif self._adjust:
            source_truth, truth = scale_exposure(truth, source), scale_exposure(truth, output)
        scores = compute_image_scores(output, truth)
        scores["psnr_gain"] = scores["psnr"] - compute_image_scores(source, source_truth)["psnr"]
        scores["chroma_error"] = compute_chroma_error(output, truth)
        scores["input_chroma_error"] = compute_chroma_error(source, source_truth)
        self._pair_scores.append(scores)
        if shadow_mask is not None:
            lab_error = compute_lab_error(output, truth)
            edge_mask = grow_mask(shadow_mask, EDGE_RADIUS) & grow_mask(~shadow_mask, EDGE_RADIUS)
            self._region_means.add_pixels("lab_error_all", lab_error)
            for region, mask in (("shadow", shadow_mask), ("lit", ~shadow_mask), ("edge", edge_mask)):
                self._region_means.add_pixels(f"lab_error_{region}", lab_error[mask])
        return scores, truth

    def get_scores(self) -> Scores:
        means = {name: float(np.mean([scores[name] for scores in self._pair_scores])) for name in self._pair_scores[0]}
        return means | self._region_means.get_scores()
