"""Finds pretrained networks: in a directory that the user names, or on the model hub."""

from pathlib import Path

from vidshadow.errors import VidshadowError
from vidshadow.files import compute_sha256

REPOSITORY = "facebook/dinov2-small"
REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
CHECKPOINT_FILENAME = "model.safetensors"
CHECKPOINT_SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
SECONDS_PER_DAY = 24 * 60 * 60


def get_encoder_digest(directory: Path | None) -> str:
    """Return the SHA-256 of the encoder's checkpoint, without downloading it."""
    return CHECKPOINT_SHA256 if directory is None else compute_sha256(get_encoder_checkpoint(directory))


def get_encoder_checkpoint(directory: Path | None) -> Path:
    if directory is not None:
        if not (directory / CHECKPOINT_FILENAME).is_file():
            raise VidshadowError(
                f"{directory} has no {CHECKPOINT_FILENAME}: --encoder needs a directory that contains {REPOSITORY}"
            )
        return directory / CHECKPOINT_FILENAME
    return download_checkpoint(
        REPOSITORY, REVISION, f"connect once, or pass --encoder a directory that contains its {CHECKPOINT_FILENAME}"
    )


def download_checkpoint(repository: str, revision: str | None, advice: str) -> Path:
    import huggingface_hub

    huggingface_hub.logging.set_verbosity_error()
    # Users of a mirror set this to decades, which overflows the HTTP client's socket wait.
    huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT = min(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, SECONDS_PER_DAY)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, CHECKPOINT_FILENAME, revision=revision))
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        raise VidshadowError(f"cannot download {repository} ({type(error).__name__}): {advice}") from error
