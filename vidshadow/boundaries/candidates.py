"""Finds candidate boundaries: the watershed lines that lie on strong edges."""

from dataclasses import dataclass

import cv2
import numpy as np

SCALES = tuple(variance**0.5 for variance in (1, 2, 4, 8))
CANNY_HIGH_FRACTION = 0.3
"""Canny's high threshold, as a fraction of the image's maximum gradient magnitude."""

MIN_EDGE_FRACTION = 0.5
"""The fraction of a boundary's pixels that must be within one pixel of a strong edge."""


@dataclass(frozen=True)
class Boundaries:
    """Each boundary is the line between two adjacent regions."""

    shape: tuple[int, int]
    points: np.ndarray
    """(P, 2) int: x and y of every pixel of every boundary."""
    boundary_ids: np.ndarray
    """(P,) the boundary index of each point, in range(count)."""
    count: int

    def average_per_boundary(self, values: np.ndarray) -> np.ndarray:
        """Return the (count,) means of (P,) per-point `values`."""
        return np.bincount(self.boundary_ids, values, self.count) / np.bincount(self.boundary_ids, minlength=self.count)

    def find_adjacent_pairs(self) -> np.ndarray:
        """Return the (L, 2) index pairs of the boundaries that touch."""
        id_map = np.full(np.add(self.shape, 2), -1)
        x, y = self.points.T + 1
        id_map[y, x] = self.boundary_ids
        neighbor_ids = np.stack([id_map[y + dy, x + dx] for dy, dx in ((0, 1), (1, -1), (1, 0), (1, 1))])
        pairs = np.stack(
            [np.minimum(neighbor_ids, self.boundary_ids), np.maximum(neighbor_ids, self.boundary_ids)], -1
        ).reshape(-1, 2)
        return np.unique(pairs[(pairs[:, 0] >= 0) & (pairs[:, 0] != pairs[:, 1])], axis=0)

    def draw_lines(self, selected: np.ndarray) -> np.ndarray:
        """Return an (H, W) uint8 image that is 255 on the boundaries where (count,) bool `selected` is true."""
        lines = np.zeros(self.shape, np.uint8)
        x, y = self.points[selected[self.boundary_ids]].T
        lines[y, x] = 255
        return lines


def find_boundaries(rgb: np.ndarray) -> Boundaries:
    """Return the candidate boundaries of (H, W, 3) uint8 `rgb`."""
    smoothed = cv2.bilateralFilter(rgb, 7, 25, 3)
    gray = cv2.cvtColor(smoothed, cv2.COLOR_RGB2GRAY).astype(np.float32)
    magnitude = cv2.GaussianBlur(cv2.magnitude(*compute_gradient(gray)), (0, 0), 1)
    minima = magnitude == cv2.erode(magnitude, np.ones((3, 3)))
    regions = cv2.watershed(smoothed, cv2.connectedComponents(minima.astype(np.uint8))[1])

    y, x = np.array(np.nonzero(regions[1:-1, 1:-1] < 0)) + 1
    neighbor_regions = np.stack([regions[y + dy, x + dx] for dy in (-1, 0, 1) for dx in (-1, 0, 1)]).astype(np.int64)
    max_region = neighbor_regions.max(0)
    min_region = np.where(neighbor_regions > 0, neighbor_regions, max_region).min(0)
    boundary_ids = np.unique(min_region << 32 | max_region, return_inverse=True)[1]
    is_on_edge = np.bincount(boundary_ids, _detect_strong_edges(gray)[y, x] > 0) >= MIN_EDGE_FRACTION * np.bincount(
        boundary_ids
    )
    is_kept = is_on_edge[boundary_ids]
    unique_ids, boundary_ids = np.unique(boundary_ids[is_kept], return_inverse=True)
    return Boundaries(gray.shape, np.column_stack([x, y])[is_kept], boundary_ids, len(unique_ids))


def compute_gradient(gray: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return cv2.Sobel(gray, -1, 1, 0), cv2.Sobel(gray, -1, 0, 1)


def _detect_strong_edges(gray: np.ndarray) -> np.ndarray:
    edges = np.zeros(gray.shape, np.uint8)
    for scale in SCALES:
        dx, dy = compute_gradient(cv2.GaussianBlur(gray, (0, 0), scale))
        # The lower bound prevents the noise of a blank image from being normalized into edges.
        gain = 1e4 / max(float(cv2.magnitude(dx, dy).max()), 20)
        derivatives = (dx * gain).astype(np.int16), (dy * gain).astype(np.int16)
        edges |= cv2.Canny(*derivatives, 0.4 * CANNY_HIGH_FRACTION * 1e4, CANNY_HIGH_FRACTION * 1e4, L2gradient=True)
    return cv2.dilate(edges, np.ones((3, 3)))
