"""`--protect` and `--only`, with stills, videos and sequences."""

import cv2
import numpy as np
import pytest
from editing_helpers import HEIGHT, WIDTH, create_shot, write_lossless_video
from media_helpers import decode_frames, get_planes
from PIL import Image

import vidshadow
from vidshadow import VidshadowError
from vidshadow.config import Settings, TimeRange
from vidshadow.editing.masks import EditableMask
from vidshadow.image import Orientation, PlanarImage

IMAGE = PlanarImage((np.zeros((HEIGHT, WIDTH), np.uint8),))
DISK = cv2.medianBlur(cv2.circle(np.zeros((HEIGHT, WIDTH), np.uint8), (150, 90), 60, 255, -1), 5)


def read_still_mask(path, image=IMAGE, option="protect"):
    return EditableMask(Settings(**{option: path})).get_mask(image, 0, None)


def create_bar_mask(index):
    """A bar with odd edges, which divide chroma samples, that moves across the left shadow."""
    mask = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    mask[61:151, 31 + 6 * index : 55 + 6 * index] = 255
    return mask


def write_bar_mask(directory, style, frame_count):
    frames = [create_bar_mask(index) for index in range(frame_count)]
    if style == "video":
        return write_lossless_video(directory / "mask.mkv", frames)
    if style == "video at twice the rate":
        return write_lossless_video(directory / "mask.mkv", list(np.repeat(frames, 2, axis=0)), 100)
    if style == "alpha video":
        frames = [np.dstack([0 * frame, frame[..., 0]]) for frame in frames]
        return write_lossless_video(directory / "mask.mkv", frames, pix_fmt="bgra")
    for index, frame in enumerate(frames):
        Image.fromarray(frame[..., 0] // (255 if "0 and 1" in style else 1)).save(directory / f"m_{1001 + index}.png")
    return directory / "m_%04d.png"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_lossless_video(tmp_path_factory.mktemp("masks") / "source.mkv", create_shot(4))


@pytest.mark.parametrize(
    ("name", "pixels", "options"),
    [
        ("white.png", DISK, {}),
        ("labels.png", DISK // 255, {}),
        ("16-bit.png", DISK * np.uint16(257), {}),
        ("float.tif", DISK / np.float32(255), {}),
        ("red.png", np.dstack([DISK // 2, 0 * DISK, 0 * DISK]), {}),
        ("translucent.png", np.dstack([0 * DISK] * 3 + [DISK // 2]), {}),
        ("default.jpg", DISK, {}),
        ("ringing.jpg", DISK, {"quality": 30}),
    ],
)
def test_a_hard_still_mask_is_exact_however_it_was_saved(tmp_path, name, pixels, options):
    Image.fromarray(pixels).save(tmp_path / name, **options)
    assert np.array_equal(read_still_mask(tmp_path / name), 255 - DISK)
    assert np.array_equal(read_still_mask(tmp_path / name, option="only"), DISK)


@pytest.mark.parametrize(
    ("name", "scale"), [("soft.png", np.uint8(1)), ("soft.jpg", np.uint8(1)), ("16.png", np.uint16(257))]
)
def test_gray_protects_in_proportion(tmp_path, name, scale):
    gradient = np.tile(np.linspace(0, 255, WIDTH).round().astype(np.uint8), (HEIGHT, 1))
    Image.fromarray(gradient * scale).save(tmp_path / name)
    mask = read_still_mask(tmp_path / name)
    assert mask[:, 85:235] == pytest.approx(255 - gradient[:, 85:235].astype(int), abs=2)
    assert (mask[:, 0].min(), mask[:, -1].max()) == (255, 0)


def test_a_small_mask_of_the_upright_frame_is_scaled_and_rotated_to_the_stored_planes(tmp_path):
    top_half = np.zeros((16, 9), np.uint8)
    top_half[:8] = 255
    Image.fromarray(top_half).save(tmp_path / "mask.png")
    rotated = PlanarImage(IMAGE.planes, orientation=Orientation.from_exif(8))
    mask = read_still_mask(tmp_path / "mask.png", rotated)
    assert not mask[:, WIDTH // 2 :].any()
    assert mask[:, : WIDTH // 2 - 10].min() == 255


@pytest.mark.parametrize("style", ["video", "video at twice the rate", "alpha video", "sequence", "0 and 1 sequence"])
def test_a_moving_mask_is_matched_by_time_in_any_order(source, tmp_path, style):
    mask = EditableMask(Settings(only=write_bar_mask(tmp_path, style, 4)))
    mask.check_input(source)
    for index in (2, 3, 0, 1):
        assert np.array_equal(mask.get_mask(IMAGE, 0.2 * index, None), create_bar_mask(index)[..., 0])
    mask.close()


@pytest.mark.parametrize(("pixel_format", "is_moving"), [("yuv420p", False), ("yuv422p10le", False), ("yuv420p", True)])
def test_protected_luma_and_subsampled_chroma_equal_the_input(tmp_path, prepared_cache, pixel_format, is_moving):
    source = write_lossless_video(tmp_path / "source.mkv", create_shot(3, color=(210, 150, 90)), pix_fmt=pixel_format)
    Image.fromarray(create_bar_mask(0)).save(mask_path := tmp_path / "mask.png")
    if is_moving:
        mask_path = write_bar_mask(tmp_path, "video", 3)
    vidshadow.process(source, output := tmp_path / "out.mkv", protect=mask_path, lossless=True, quality="fast")
    for index, frames in enumerate(zip(decode_frames(source), decode_frames(output), strict=True)):
        for original, actual in zip(*map(get_planes, frames), strict=True):
            bar = create_bar_mask(index * is_moving)[..., 0]
            is_protected = cv2.resize(bar, original.shape[::-1], interpolation=cv2.INTER_AREA) > 0
            assert np.array_equal(actual[is_protected], original[is_protected])
            is_adjacent = cv2.dilate(is_protected.view(np.uint8), np.ones((7, 7))) > 0
            assert (actual != original)[is_adjacent].any()


@pytest.mark.parametrize("style", ["video", "sequence"])
def test_a_mask_one_frame_short_is_refused_before_the_job_but_serves_a_shorter_excerpt(source, tmp_path, style):
    mask_path, progress_calls = write_bar_mask(tmp_path, style, 3), []
    with pytest.raises(VidshadowError, match=r"too short: it ends at 0\.[46]\d s, and the input has a frame at 0\.60"):
        vidshadow.process(source, tmp_path / "out.mkv", protect=mask_path, progress=lambda *_: progress_calls.append(1))
    assert not progress_calls
    assert not (tmp_path / "out.mkv").exists()
    EditableMask(Settings(protect=mask_path)).check_input(source, TimeRange(0.2, 0.4))


def test_an_empty_or_unreadable_mask_is_refused(tmp_path):
    Image.fromarray(0 * DISK).save(tmp_path / "black.png")
    write_lossless_video(tmp_path / "black.mkv", [0 * create_bar_mask(0)] * 2)
    (tmp_path / "notes.txt").write_text("not a mask")
    for name, message in [
        ("black.png", "empty"),
        ("black.mkv", "empty"),
        ("notes.txt", "notes.txt"),
        ("no.png", "no.png"),
    ]:
        with pytest.raises(VidshadowError, match=message):
            EditableMask(Settings(only=tmp_path / name))
