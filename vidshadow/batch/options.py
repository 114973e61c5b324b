"""Serializes the options that determine a batch's outputs, so that a later run can compare them.

The serialization describes what the user requested, and not the build that ran: bundled weights are identified by
name, and the version is not part of it. An upgrade therefore does not invalidate finished outputs.
"""

import hashlib
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vidshadow.config import Settings
from vidshadow.editing.masks import list_mask_files
from vidshadow.files import compute_sha256
from vidshadow.models.weights import BUNDLED_WEIGHT_NAMES, BUNDLED_WEIGHTS_DIRECTORY, find_weights
from vidshadow.pipeline.request import Request

Options = dict[str, Any]
"""JSON values by option name. The names are stored in records: changing the set requires a migration."""

MASK_OPTION_NAMES = ("protect", "only", "edits")

FORMAT_1_WEIGHTS_SHA256 = {
    "default": "aa24360b09b6525064db130d9783b10f7ffb9fc384bbc927db03bc22369136f9",
    "s3r": "b8b998278ff88ed87e3c20abb69c1c71bac0b9ae810f72faf40ffdda6220ac99",
}
"""The bundled weights of version 0.1.0, which is the only version that wrote format 1."""


def serialize_options(request: Request) -> Options:
    """Return the options of `request` that affect an output's content. A user's file is identified by its SHA-256."""
    settings = request.settings
    options = asdict(settings) | asdict(request.encoding) | asdict(request.time_range)
    del options["backend"], options["encoder"]
    find_weights(weights := settings.weights or "default")  # Raises for a file that is unreadable or invalid.
    options["weights"] = weights if weights in BUNDLED_WEIGHT_NAMES else compute_sha256(Path(weights))
    for name in MASK_OPTION_NAMES:
        options[name] = _hash_files(list_mask_files(Settings(**{name: options[name]})))
    return options | {"compare": request.compare, "matte": bool(request.matte)}


def _hash_files(paths: list[Path]) -> str | None:
    """Return the SHA-256 of a single file, a hash over those of several, or None if none exists."""
    digests = [compute_sha256(path) for path in paths if path.is_file()]
    return hashlib.sha256("".join(digests).encode()).hexdigest() if len(digests) > 1 else next(iter(digests), None)


def compute_build_id(options: Options) -> str:
    """Identify the version of vidshadow and, if `options` selects bundled weights, their content."""
    digest = options["weights"]
    if digest in BUNDLED_WEIGHT_NAMES:
        digest = compute_sha256(BUNDLED_WEIGHTS_DIRECTORY / f"{digest}.safetensors")
    return f"{version('vidshadow')}+{digest[:12]}"


def compute_format_1_keys(options: Options) -> set[str]:
    """Return the hashes that a format 1 record can hold for `options`. They were computed over this `repr` text."""
    if options["only"] or options["edits"] or options["codec_options"]:
        return set()
    weights = FORMAT_1_WEIGHTS_SHA256.get(options["weights"], options["weights"])
    crf = None if options["crf"] is None else float(options["crf"])
    template = (
        "({{'weights': {weights!r}, 'encoder': None, 'quality': {quality!r}, 'strength': {strength!r}, "
        "'smooth': {smooth!r}, 'plate': {plate!r}, 'shadows': {shadows!r}, 'region': {region!r}, "
        "'protect': {protect!r}}}, Encoding(codec={codec!r}, crf={crf!r}, preset={preset!r}, lossless={lossless!r}), "
        "{compare!r}, {matte!r}, Span(start={start!r}, duration={duration!r}), '0.1.0')"
    )
    values = options | {"weights": weights, "strength": float(options["strength"]), "crf": crf}
    values["start"] = options["start"] or 0
    # `--no-smooth` was hashed as 0, and `--smooth 0` as 0.0.
    smooth_values = [float(options["smooth"])] if options["smooth"] else [0, 0.0]
    texts = (template.format_map(values | {"smooth": smooth}) for smooth in smooth_values)
    return {hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts}
