"""Packs what `scripts/gpu.sh` needs on an offline GPU machine, as numbered parts of one tar archive.

The machine is assumed to have a checkout, torch, Triton, ONNX, ONNX Runtime, OpenCV, Numba, huggingface_hub, pytest,
pytest-xdist and Hypothesis. The archive adds the context encoder and the remaining wheels, and holds no vidshadow code.
"""

import argparse
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from vidshadow.models.hub import REPOSITORY, REVISION, get_encoder_checkpoint

WHEEL_NAMES = "av", "pillow-heif", "platformdirs"


def create_archive(python_version: str, platform: str) -> bytes:
    buffer, checkpoint = io.BytesIO(), get_encoder_checkpoint(None)
    with (
        tempfile.TemporaryDirectory() as directory,
        tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive,
    ):
        options = f"-q --no-deps --only-binary :all: --python-version {python_version} --platform {platform}".split()
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "-d", directory, *WHEEL_NAMES], check=True)
        archive.add(directory, "wheels")
        # The layout of the Hugging Face cache.
        archive.add(checkpoint, f"hub/models--{REPOSITORY.replace('/', '--')}/snapshots/{REVISION}/{checkpoint.name}")
    return buffer.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("directory", type=Path, help="receives part-00, part-01 and so on")
    parser.add_argument("--part-size", type=int, default=48, metavar="MIB", help="the maximum size of a part")
    parser.add_argument("--python-version", default="3.12", help="of the GPU machine")
    parser.add_argument("--platform", default="manylinux_2_28_x86_64", help="the wheel tag of the GPU machine")
    arguments = parser.parse_args()
    if arguments.part_size < 2:
        parser.error(f"--part-size must be at least 2, not {arguments.part_size}")

    archive, part_bytes = create_archive(arguments.python_version, arguments.platform), arguments.part_size << 20
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for stale_part in arguments.directory.glob("part-[0-9][0-9]"):
        stale_part.unlink()
    for index, start in enumerate(range(0, len(archive), part_bytes)):
        path = arguments.directory / f"part-{index:02}"
        print(f"{path}: {path.write_bytes(archive[start : start + part_bytes]) / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
