"""Labels boundaries with a conditional random field (CRF), solved by graph cut, and traces them as polylines."""

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

UNARY_WEIGHT = 0.5
BETA = 16
COST_SCALE = 1000
"""`maximum_flow` takes integer capacities."""


def add_ground_prior(logits: np.ndarray, ground_probability: np.ndarray) -> np.ndarray:
    """Add the smoothed log odds of `ground_probability` to the shadow `logits`."""
    return logits + np.log((ground_probability + 0.02) / (1.02 - ground_probability))


def split_contours(logits: np.ndarray, features: np.ndarray, adjacent_pairs: np.ndarray) -> np.ndarray:
    """Return the minimum-cost labels, True for shadow. Adjacent boundaries with similar `features` favor one label."""
    boundary_count, (first, second) = len(logits), adjacent_pairs.T
    similarity = np.exp(-BETA * ((features[first] - features[second]) ** 2).sum(1))
    nodes, source, sink = np.arange(boundary_count), boundary_count, boundary_count + 1
    tails = np.concatenate([first, second, np.where(logits > 0, source, nodes)])
    heads = np.concatenate([second, first, np.where(logits > 0, nodes, sink)])
    costs = (
        (COST_SCALE * np.concatenate([similarity, similarity, UNARY_WEIGHT * np.abs(logits)])).round().astype(np.int32)
    )
    graph = coo_array((costs, (tails.astype(np.int32), heads.astype(np.int32))), (sink + 1, sink + 1)).tocsr()
    unsaturated = graph - maximum_flow(graph, source, sink).flow > 0
    return np.isin(nodes, breadth_first_order(unsaturated, source, return_predecessors=False))


def trace_contours(lines: np.ndarray) -> list[np.ndarray]:
    """Convert one-pixel `lines` to (N, 2) polylines of x and y. findContours visits each twice, so drop repeats."""
    is_unvisited, polylines = lines > 0, []
    for outline in cv2.findContours(lines, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]:
        points = outline[:, 0].astype(np.int32)
        is_new = np.zeros(len(points), bool)
        is_new[np.unique(points, axis=0, return_index=True)[1]] = True
        is_new &= is_unvisited[points[:, 1], points[:, 0]]
        is_unvisited[points[:, 1], points[:, 0]] = False
        for start, end in np.flatnonzero(np.diff(is_new, prepend=False, append=False)).reshape(-1, 2):
            polylines.append(points[max(start - 1, 0) : end + 1])
    return polylines
