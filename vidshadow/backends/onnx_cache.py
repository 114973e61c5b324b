"""The cache of exported ONNX graphs. A warm run reads it without importing torch."""

import functools
import hashlib
import logging
import subprocess
import sys
import zipfile
from pathlib import Path

from vidshadow.errors import VidshadowError
from vidshadow.files import compute_sha256, get_cached_file, is_cached
from vidshadow.image import Transfer
from vidshadow.models.hub import get_encoder_checkpoint, get_encoder_digest
from vidshadow.models.weights import SCENE_PLATE_KEY, find_weights, read_metadata

log = logging.getLogger(__name__)

EXPORTER_SOURCES = ("backends/onnx_compile.py", "backends/sessions.py", "models/grid.py")
ENCODER_SOURCES = ("models/dinov2.py",)
GENERATOR_SOURCES = ("models/*.py", "engine/*.py")
STAGE_SOURCES = ("models/color.py", "models/layers.py", "models/residual.py", "engine/*.py")


def get_encoder_graph(directory: Path | None) -> Path:
    """Return the int8 graph of the context encoder in `directory`, or of the default one."""
    return get_cached_file(
        _get_encoder_name(directory), lambda output: _export_part("encoder", get_encoder_checkpoint(directory), output)
    )


def is_encoder_ready(directory: Path | None) -> bool:
    return is_cached(_get_encoder_name(directory))


def get_generator_archive(weights: Path) -> Path:
    """Return a ZIP file of the graphs `predict_residual` and, if the architecture has one, `context_head`."""
    name = f"generator-{_compute_key(compute_sha256(weights), GENERATOR_SOURCES)}.zip"
    return get_cached_file(name, lambda output: _write_generator_archive(weights, output))


def get_stage_archive(transfer: Transfer) -> Path:
    """Return a ZIP file with one graph for each stage of `StepStages(transfer)`."""
    name = f"stages-{_compute_key(transfer, STAGE_SOURCES)}.zip"
    return get_cached_file(name, lambda output: _export_part("stages", transfer, output))


def read_graph(archive: Path, name: str) -> bytes:
    with zipfile.ZipFile(archive) as file:
        return file.read(name)


def compute_content_key(weights: Path, encoder_digest: str) -> str:
    """Return a digest of all weights and source files that a compiled context network or step depends on."""
    content = f"{compute_sha256(weights)} {compute_sha256(find_weights(None))} {encoder_digest}"
    return _compute_key(content, ("models/*.py", "engine/*.py", "backends/*.py"))


def _write_generator_archive(weights: Path, output: Path) -> None:
    """Copy `weights` into the template that all weight files of one layout share."""
    import onnx
    from safetensors.numpy import load_file

    tensors = load_file(weights)
    tensors.pop(SCENE_PLATE_KEY, None)
    layout = sorted(read_metadata(weights).items()), sorted((name, tensor.shape) for name, tensor in tensors.items())
    template_name = f"generator-template-{_compute_key(repr(layout), GENERATOR_SOURCES)}.zip"
    template_path = get_cached_file(template_name, lambda path: _export_part("generator", weights, path))
    with zipfile.ZipFile(template_path) as template, zipfile.ZipFile(output, "w") as archive:
        for graph_name in template.namelist():
            model = onnx.load_from_string(template.read(graph_name))
            for initializer in model.graph.initializer:
                if (key := initializer.name.removeprefix("owner.")) not in tensors:
                    raise VidshadowError(f"{weights} has no tensor {key}, which the graph {graph_name} needs")
                initializer.CopyFrom(onnx.numpy_helper.from_array(tensors[key].astype("float32"), initializer.name))
            archive.writestr(graph_name, model.SerializeToString())


def _get_encoder_name(directory: Path | None) -> str:
    return f"encoder-{_compute_key(get_encoder_digest(directory), ENCODER_SOURCES)}.onnx"


@functools.cache
def _compute_key(content: str, source_patterns: tuple[str, ...]) -> str:
    package = Path(__file__).parents[1]
    paths = sorted(path for pattern in (*source_patterns, *EXPORTER_SOURCES) for path in package.glob(pattern))
    return hashlib.sha256(" ".join([content, *map(compute_sha256, paths)]).encode()).hexdigest()[:24]


def _export_part(part: str, source: Path | str, output: Path) -> None:
    """Export in a child process, so that torch's memory and the exporter's warnings stay out of the job."""
    log.info("Preparing the %s for this machine (once)", part)
    command = [sys.executable, "-P", "-m", "vidshadow.backends.onnx_compile", part, str(source), str(output)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise VidshadowError(f"cannot export the {part} from {source}: {reason}")
