"""Lists the image pairs of a dataset directory with the ISTD or SRD layout."""

import re
from pathlib import Path

from vidshadow.errors import VidshadowError
from vidshadow.media.images import IMAGE_FORMATS

GROUND_TRUTH_DIRECTORY_NAMES = ("free", "shadow_free", "shadow-free")


def find_pairs(directory: Path) -> list[tuple[Path, Path]]:
    """Return the path of each shadowed image in `directory`, with the path of its shadow-free ground truth."""
    layouts = [(path, path.with_name(f"{path.name[:-1]}C")) for path in sorted(directory.glob("*_A"))]
    layouts += [(directory / "shadow", directory / name) for name in GROUND_TRUTH_DIRECTORY_NAMES]
    layout = next((layout for layout in layouts if all(path.is_dir() for path in layout)), None)
    if layout is None:
        raise VidshadowError(f"{directory} must contain shadow/ and shadow_free/ (SRD), or X_A/ and X_C/ (ISTD)")
    shadow_directory, ground_truth_directory = layout
    ground_truth_paths = {
        re.sub(r"_(free|no_shadow)$", "", path.stem): path for path in _list_images(ground_truth_directory)
    }
    shadow_paths = _list_images(shadow_directory)
    if unpaired_path := next((path for path in shadow_paths if path.stem not in ground_truth_paths), None):
        raise VidshadowError(f"{unpaired_path} has no shadow-free image of the same name in {ground_truth_directory}")
    if not shadow_paths:
        raise VidshadowError(f"{shadow_directory} contains no images")
    return [(path, ground_truth_paths[path.stem]) for path in shadow_paths]


def _list_images(directory: Path) -> list[Path]:
    paths = directory.iterdir()
    return sorted(path for path in paths if path.suffix.lower() in IMAGE_FORMATS and not path.name.startswith("."))
