"""ONNX Runtime sessions, configured to share the cores with a video encoder."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime

DIMENSION_STRIDES = (1, 2, 4, 8, 16)


def get_dimension_names(stride: int) -> tuple[str, str]:
    """Return the names of the symbolic height and width of a graph's inputs at `stride`."""
    return f"height_{stride}", f"width_{stride}"


def open_session(
    graph: Path | bytes, threads: int, size: tuple[int, int] | None = None
) -> onnxruntime.InferenceSession:
    """With a working (height, width) `size`, the session takes only that size and folds what depends on it."""
    # On Windows, ONNX Runtime's ETW telemetry ignores the environment variable ORT_DISABLE_TELEMETRY.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 3
    if size is not None:
        for stride in DIMENSION_STRIDES:
            for name, length in zip(get_dimension_names(stride), size, strict=True):
                options.add_free_dimension_override_by_name(name, length // stride)
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class GraphFunction:
    """Calls a graph from `vidshadow.backends.onnx_compile` with the positional arguments of its torch function.

    The session opens on a thread, without the GIL, while the caller goes on to import and load the kernels.
    """

    def __init__(self, graph: Path | bytes, threads: int, size: tuple[int, int] | None = None) -> None:
        executor = ThreadPoolExecutor(1, "vidshadow-load")
        self._session = executor.submit(open_session, graph, threads, size)
        executor.shutdown(wait=False)

    @cached_property
    def _input_indices(self) -> dict[str, int]:
        """The exporter drops unused inputs."""
        return {node.name: int(node.name.removeprefix("input_")) for node in self._session.result().get_inputs()}

    def __call__(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return self._session.result().run(None, {name: inputs[index] for name, index in self._input_indices.items()})
