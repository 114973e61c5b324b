"""Weight files: safetensors with a format version. Finding and migrating one does not import torch."""

import logging
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from vidshadow.errors import VidshadowError
from vidshadow.files import atomic_write, compute_sha256, get_cached_file, translate_write_errors
from vidshadow.models.migration import migrate_state_dict
from vidshadow.models.registry import ARCHITECTURES, Architecture

if TYPE_CHECKING:
    from vidshadow.models.base import ShadowGenerator

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
BUNDLED_WEIGHTS_DIRECTORY = Path(str(files("vidshadow_weights")))
BUNDLED_WEIGHT_NAMES = ("default", "s3r")
SCENE_PLATE_KEY = "scene_plate"
TORCH_SIGNATURES = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")
"""The first bytes that `torch.save` writes, since and before version 1.6."""


def find_weights(weights: str | Path | None) -> Path:
    """Return a file in the current format for a bundled name, a weight file or an S3R-Net checkpoint.

    Older formats and checkpoints are converted into the cache; the original is never changed.
    """
    name = str(weights or "default")
    path = BUNDLED_WEIGHTS_DIRECTORY / f"{name}.safetensors" if name in BUNDLED_WEIGHT_NAMES else Path(name)
    try:
        with path.open("rb") as file:
            if file.read(4) in TORCH_SIGNATURES:
                return _get_converted_path(path, _convert_checkpoint)
        version = int(read_metadata(path)["vidshadow_format"])
        if version > FORMAT_VERSION:
            raise VidshadowError(f"{path} is in weights format {version}: upgrade vidshadow to read it")
        get_architecture(path)
        return path if version == FORMAT_VERSION else _get_converted_path(path, _migrate_weights)
    except OSError as error:
        raise VidshadowError(f"cannot read the weights {path}: {error.strerror}") from error
    except (SafetensorError, KeyError, ValueError) as error:
        raise VidshadowError(f"{path} is not a vidshadow weights file") from error


def read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "numpy") as file:
        return dict(file.metadata() or {})


def read_scene_plate(path: Path) -> np.ndarray | None:
    """Return the plate that `finetune` stored in `path`, as `create_initial_state` takes it, or None."""
    with safe_open(path, "numpy") as file:
        if SCENE_PLATE_KEY not in set(file.keys()):
            return None
        plate: np.ndarray = file.get_tensor(SCENE_PLATE_KEY)
    if plate.dtype != np.uint8 or plate.ndim != 3 or len(plate) != 5 or not plate.size:
        raise VidshadowError(f"{SCENE_PLATE_KEY} in {path} must be (5, H, W) uint8, not {plate.shape} {plate.dtype}")
    return plate


def get_architecture(path: Path) -> Architecture:
    return ARCHITECTURES[read_metadata(path)["architecture"]]


def get_context_weights(path: Path) -> Path:
    """Return `path`, or the default weights if its architecture has no context head."""
    return path if get_architecture(path).has_context_head else find_weights(None)


def load_generator(path: Path) -> "ShadowGenerator":
    """Return the generator in the weight file `path`, in evaluation mode."""
    from safetensors.torch import load_file as load_torch_file

    current_path = find_weights(path)
    state_dict = load_torch_file(current_path)
    state_dict.pop(SCENE_PLATE_KEY, None)
    try:
        generator_class = get_architecture(current_path).import_class()
        generator = generator_class.from_metadata(read_metadata(current_path), state_dict)
        generator.load_state_dict(state_dict)
    except (KeyError, ValueError, RuntimeError) as error:
        raise VidshadowError(f"{path} does not hold the layers of a known generator architecture") from error
    return generator.eval()


def save_generator(
    generator: "ShadowGenerator", path: Path, *, scene_plate: np.ndarray | None = None, overwrite: bool = True
) -> None:
    """Write `generator` atomically, with its matrices and kernels in float16."""
    state_dict = {
        name: (tensor.half() if tensor.ndim > 1 else tensor).cpu().contiguous().numpy()
        for name, tensor in generator.state_dict().items()
    }
    if scene_plate is not None:
        state_dict[SCENE_PLATE_KEY] = np.ascontiguousarray(scene_plate)
    _write_weights(path, state_dict, {"architecture": generator.architecture, **generator.get_metadata()}, overwrite)


def _write_weights(path: Path, state_dict: dict[str, np.ndarray], metadata: dict[str, str], overwrite: bool) -> None:
    with atomic_write(path, overwrite=overwrite) as temporary_path, translate_write_errors(path):
        temporary_path.write_bytes(save(state_dict, metadata | {"vidshadow_format": str(FORMAT_VERSION)}))


def _get_converted_path(source: Path, convert: Callable[[Path, Path], None]) -> Path:
    """Return the cached result of `convert(source, destination)`, and create it if it is missing or damaged."""
    migration_digest = compute_sha256(Path(__file__).with_name("migration.py"))
    name = f"weights-{migration_digest[:8]}-{compute_sha256(source)[:24]}.safetensors"
    return get_cached_file(name, lambda destination: convert(source, destination))


def _migrate_weights(source: Path, destination: Path) -> None:
    metadata = read_metadata(source)
    _write_weights(destination, migrate_state_dict(metadata["architecture"], load_file(source)), metadata, True)


def _convert_checkpoint(source: Path, destination: Path) -> None:
    """Convert a checkpoint in the S3R-Net authors' format."""
    import torch

    from vidshadow.models.s3r import PaperGenerator

    log.info("Converting %s (once)", source)
    try:
        # With weights_only, the unpickler builds only tensors and plain containers.
        checkpoint = torch.load(source, "cpu", weights_only=True)
        tensors = checkpoint.get("model_state_dict", checkpoint)
        state_dict = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
        generator = PaperGenerator.from_metadata({"reduction": "1"}, state_dict)
        generator.load_state_dict(state_dict)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise VidshadowError(f"{source} is not an S3R-Net checkpoint of plain tensors") from error
    save_generator(generator, destination)
