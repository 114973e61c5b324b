import itertools
import json

import av
import cv2
import media_helpers
import numpy as np
import pytest
from PIL import Image

import vidshadow
from vidshadow.boundaries.candidates import find_boundaries
from vidshadow.boundaries.contours import split_contours, trace_contours
from vidshadow.boundaries.features import compute_features
from vidshadow.files import DEMO_CLIP
from vidshadow.media.reader import read_frames

MAGENTA = np.array([255, 26, 204])


def read_rgb_frames(*paths):
    """Return one tuple of float RGB arrays per frame, with one array per path."""
    videos = [[media_helpers.to_rgb(frame) * 1.0 for frame in media_helpers.decode_frames(path)] for path in paths]
    return list(zip(*videos, strict=True))


def test_a_step_edge_gives_one_boundary_with_its_intensity_ratio():
    image = np.full((60, 80, 3), 200, np.uint8)
    image[:, 40:] = 80
    boundaries = find_boundaries(image)
    assert set(boundaries.points[:, 0]) <= {39, 40}
    assert len(boundaries.points) == 58
    features = compute_features(image, boundaries, np.eye(6, dtype=np.float32))
    assert features.shape == (1, 48)
    assert features[0, [0, 6, 47]] == pytest.approx([0.4, 1, 80 / 255], abs=0.12)


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_finds_the_labels_of_minimum_cost(seed):
    rng = np.random.default_rng(seed)
    logits, features = rng.normal(0, 2, 7), rng.random((7, 2)) / 3
    links = np.array(list(itertools.combinations(range(7), 2)))[rng.random(21) < 0.4]

    def compute_cost(labels):
        unary = np.logaddexp(0, np.where(labels, -logits, logits)).sum()
        pairwise = [np.exp(-16 * ((features[a] - features[b]) ** 2).sum()) for a, b in links if labels[a] != labels[b]]
        return 0.5 * unary + sum(pairwise)

    min_cost = min(map(compute_cost, itertools.product([False, True], repeat=7)))
    assert compute_cost(split_contours(logits, features, links)) == pytest.approx(min_cost, abs=0.01)


def test_tracing_covers_each_line_once():
    lines = cv2.circle(cv2.line(np.zeros((50, 90), np.uint8), (3, 5), (40, 30), 255), (65, 25), 15, 255)
    paths = trace_contours(lines)
    assert np.array_equal(cv2.polylines(np.zeros_like(lines), paths, False, 255), lines)
    assert sum(map(len, paths)) < 1.1 * np.count_nonzero(lines)


def test_a_rotated_photos_matte_overlay_and_contours_are_upright(prepared_cache, tmp_path):
    shaded, _, shape = media_helpers.create_scene((640, 360))
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(shaded)).save(tmp_path / "a.png", exif=exif)
    completed = media_helpers.run_cli(
        "detect", "a.png", "--mask", "m.png", "--overlay", "o.png", "--json", cwd=tmp_path
    )
    detections = json.loads(completed.stdout)
    assert (detections["width"], detections["height"]) == (640, 360)
    assert detections["shadow_share"] == pytest.approx(shape.mean(), rel=0.15)
    outlines = [np.array(contour) for contour in detections["frames"][0]["contours"]]
    assert np.abs(cv2.fillPoly(np.zeros_like(shape), outlines, 1) - shape).mean() < 0.02
    mask, overlay = (np.rot90(np.array(Image.open(tmp_path / name)), -1) for name in ("m.png", "o.png"))
    assert np.abs(mask / 255 - shape).mean() < 0.02
    assert (overlay == shaded)[mask == 0].all()
    assert (overlay[..., 0] > overlay[..., 1] + 60)[mask > 200].all()


def test_boundaries_are_thin_lines_along_the_shadows_on_the_ground(prepared_cache, tmp_path):
    Image.fromarray(next(read_frames(DEMO_CLIP)).to_rgb_array()).resize((1600, 900)).save(photo := tmp_path / "a.png")
    for method in ("matte", "boundaries"):
        vidshadow.detect(photo, method=method, mask=tmp_path / f"{method}.png")
    matte, lines = (cv2.imread(str(tmp_path / f"{method}.png"), 0) for method in ("matte", "boundaries"))
    assert lines.shape == (900, 1600)
    assert np.count_nonzero(lines) > 800
    assert not cv2.erode(lines, np.ones((3, 3))).any()
    assert (cv2.morphologyEx(matte, cv2.MORPH_GRADIENT, np.ones((15, 15))) > 60)[lines > 0].mean() > 0.85


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (300, 200)])
def test_a_blank_image_has_no_boundaries(prepared_cache, tmp_path, size):
    Image.new("L", size, 128).save(tmp_path / "a.png")
    assert vidshadow.detect(tmp_path / "a.png", method="boundaries").frames[0].contours == []


def test_a_videos_mask_and_overlay_show_the_shadow_and_keep_timestamps_and_audio(prepared_cache, clip, tmp_path):
    mask_path, overlay_path = tmp_path / "m.mkv", tmp_path / "o.mp4"
    detections = vidshadow.detect(clip, mask=mask_path, overlay=overlay_path)
    expected_times = media_helpers.read_frame_times(clip)
    assert [round(frame.time, 3) for frame in detections.frames] == expected_times
    assert media_helpers.read_frame_times(mask_path) == media_helpers.read_frame_times(overlay_path) == expected_times
    assert media_helpers.read_packets(overlay_path, audio=0) == media_helpers.read_packets(clip, audio=0)
    for index, (original, mask, overlay) in enumerate(read_rgb_frames(clip, mask_path, overlay_path)):
        shape, opacity = media_helpers.create_scene(at=0.3 + 0.01 * index)[2], mask / 510
        assert np.abs(mask[..., 0] / 255 - shape).mean() < 0.3 * shape.mean()
        error = np.abs(overlay - (original + (MAGENTA - original) * opacity)).mean(2)
        assert error[shape > 0.9].mean() < 8
        assert error[shape < 0.01].mean() < 4


def test_a_videos_boundaries_are_drawn_where_its_contours_are(prepared_cache, tmp_path):
    mask_path, overlay_path = tmp_path / "m.mkv", tmp_path / "o.mkv"
    options = {"method": "boundaries", "start": 1, "duration": 0.05, "mask": mask_path, "overlay": overlay_path}
    detections = vidshadow.detect(DEMO_CLIP, **options)
    assert [round(frame.time, 3) for frame in detections.frames] == media_helpers.read_frame_times(mask_path)
    for detection, (mask, overlay) in zip(detections.frames, read_rgb_frames(mask_path, overlay_path), strict=True):
        polylines = [np.array(contour, np.int32) for contour in detection.contours]
        lines = cv2.polylines(np.zeros(mask.shape[:2], np.uint8), polylines, False, 255) > 0
        assert lines.sum() > 100
        assert np.array_equal(mask[..., 0] > 127, lines)
        assert (overlay[..., 0] > overlay[..., 1] + 60)[lines].mean() > 0.95


def test_only_the_first_of_two_video_tracks_is_written(prepared_cache, clip, tmp_path):
    with av.open(clip) as source, av.open(two_tracks := tmp_path / "two.mkv", "w") as output:
        streams = [output.add_stream_from_template(source.streams.video[0]) for _ in range(2)]
        for stream in streams:
            source.seek(0)
            for packet in source.demux(video=0):
                if packet.size:
                    packet.stream = stream
                    output.mux(packet)
    assert len(vidshadow.detect(two_tracks, mask=tmp_path / "m.mkv", overlay=tmp_path / "o.mkv").frames) == 10
    for name in ("m.mkv", "o.mkv"):
        with av.open(tmp_path / name) as container:
            assert len(container.streams) == 1
            assert len(list(container.decode(video=0))) == 10


@pytest.mark.parametrize("options", [{"start": -1}, {"start": float("nan")}, {"duration": 0}, {"method": "edges"}])
def test_invalid_options_are_refused_for_a_photo_too(tmp_path, options):
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    with pytest.raises(vidshadow.VidshadowError, match=f"{next(iter(options))} must be"):
        vidshadow.detect(tmp_path / "a.png", **options)


def test_the_default_overlay_is_written_beside_the_input_and_replaces_no_file(prepared_cache, clip):
    assert media_helpers.run_cli("detect", clip).returncode == 0
    media_helpers.assert_refused(media_helpers.run_cli("detect", clip), "clip.shadows.mp4 already exists")
    media_helpers.assert_refused(media_helpers.run_cli("detect", clip, "--mask", clip, "--overwrite"), "never replaced")
