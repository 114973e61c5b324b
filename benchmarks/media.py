"""Runs every file of a directory through `process` with default settings, and compares each output with its input.

    python benchmarks/media.py DIRECTORY [NAME_PART ...]

It reads both sides with PyAV and Pillow directly, so that it shares no code with what it checks.
"""

import logging
import re
import sys
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from av.stream import Disposition
from PIL import Image

import vidshadow

EXPECTED_ERRORS = {
    "audio_only": "no video",
    "audio-only": "no video",
    "aac-tracks": "no video",
    "no-moov": "cannot read",
}
CORRUPT_FILES = ("truncated-download",)
IMAGE_SUFFIXES = (".jpg", ".png", ".heic")
REWRITTEN_TAGS = {"encoder", "software", "major_brand", "minor_version", "compatible_brands", "duration", "vendor_id"}
SIDE_DATA = ("DISPLAYMATRIX", "MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL", "A53_CC")
MIN_PSNR = 32


def read_tags(owner):
    tags = {key.lower(): value for key, value in owner.metadata.items() if value != "und"}
    # FFmpeg rewrites coordinates and times in its own notation, so they are compared by value.
    tags |= {
        key: [float(n) for n in re.findall(r"[+-][\d.]+", value)]
        for key, value in tags.items()
        if key.startswith("location")
    }
    if "creation_time" in tags:
        tags["creation_time"] = re.sub(r"(\.0+)?Z", "", tags["creation_time"]).replace(" ", "T")
    # It also shows a timecode track's start on each stream that refers to it.
    skipped = REWRITTEN_TAGS | ({"timecode"} if getattr(owner, "type", "") == "audio" else set())
    return {key: value for key, value in tags.items() if key not in skipped}


def get_track_properties(frame, stream):
    """Return the properties of a video track that must be preserved, from its first frame."""
    is_full_range = frame.color_range == 2 or frame.format.name.startswith("yuvj") or frame.format.is_rgb
    properties = {
        "size": (frame.width, frame.height),
        "pixel format": frame.format.name.replace("yuvj", "yuv"),
        "color": (frame.colorspace, frame.color_primaries, frame.color_trc, is_full_range),
        "pixel aspect ratio": Fraction(stream.sample_aspect_ratio or 1),
        "interlacing": frame.interlaced_frame and stream.cctx.field_order,
    }
    for side_data_name in SIDE_DATA:
        data = frame.side_data.get(side_data_name)
        properties[side_data_name] = data and bytes(data)
    if properties[SIDE_DATA[1]]:
        numbers = np.frombuffer(properties[SIDE_DATA[1]], np.int32)[:20]
        properties[SIDE_DATA[1]] = (numbers[::2] / numbers[1::2]).round(3).tolist()
    return properties


def describe_file(path):
    with av.open(path) as container:
        streams = {
            stream.index: {
                "type": "cover" if stream.disposition & Disposition.attached_pic else stream.type,
                "tags": read_tags(stream),
                "flags": stream.disposition & (Disposition.forced | Disposition.attached_pic),
                "name": stream.name,
                "times": [],
                "content": [stream.data] if stream.type == "attachment" else [],
            }
            for stream in container.streams
        }
        decoders = {
            s.index: av.CodecContext.create("libvpx-vp9", "r")
            for s in container.streams
            if "alpha_mode" in read_tags(s)
        }
        for packet in container.demux():
            description = streams[packet.stream.index]
            if description["type"] == "video":
                try:
                    frames = decoders.get(packet.stream.index, packet.stream.cctx).decode(packet)
                except av.FFmpegError:
                    continue
                for frame in frames:
                    description.setdefault("properties", get_track_properties(frame, packet.stream))
                    description["times"].append(float(frame.pts * Fraction(packet.stream.time_base)))
                    description["content"].append(
                        frame.to_ndarray(format="rgb24", width=96, height=64, interpolation="AREA")
                    )
            elif packet.size and not (packet.is_corrupt and packet.pos + packet.size >= container.size):
                description["times"].append(float((packet.pts or 0) * Fraction(packet.time_base)))
                description["content"].append(bytes(packet))
        chapters = [
            (round(float(c["start"] * Fraction(c["time_base"])), 3), c["metadata"]) for c in container.chapters()
        ]
        return streams, read_tags(container), chapters


def compare_videos(source, output, baseline_path, notes):
    (actual_streams, actual_tags, actual_chapters), (expected_streams, expected_tags, expected_chapters) = (
        describe_file(output),
        describe_file(source),
    )
    baseline = describe_file(baseline_path)[0]
    if "creation_time" in expected_tags:
        # FFmpeg joins the two values of a file that stores it twice. The output must have one.
        expected_tags["creation_time"] = expected_tags["creation_time"].partition(";")[0]
    if actual_chapters != expected_chapters:
        yield "chapters"
    yield from (f"tag {key}" for key, value in expected_tags.items() if actual_tags.get(key) != value)
    unmatched, shifts = list(actual_streams), []
    for index, expected in expected_streams.items():
        if any(note.startswith(f"stream {index} ") for note in notes) or expected["name"] == "dvd_nav_packet":
            continue
        same_type = [i for i in unmatched if actual_streams[i]["type"] == expected["type"]]
        match = next(
            (i for i in same_type if expected["type"] != "data" or actual_streams[i]["name"] == expected["name"]), None
        )
        if match is None:
            yield f"stream {index} is missing"
            continue
        unmatched.remove(match)
        actual, name = actual_streams[match], f"{expected['type']} {index}"
        preserved_keys = ("language", "title", "timecode", "filename")
        yield from (
            f"{name} {key}"
            for key in preserved_keys
            if key in expected["tags"] and actual["tags"].get(key) != expected["tags"][key]
        )
        if actual["flags"] != expected["flags"]:
            yield f"{name} flags"
        if "timecode" in expected["tags"] and expected["type"] == "data":
            continue
        if len(actual["times"]) != len(expected["times"]):
            yield f"{name} has {len(actual['times'])} of {len(expected['times'])}"
            continue
        if expected["times"] and expected["type"] != "cover":
            shifts.append(np.subtract(actual["times"], expected["times"]))
            forward = np.diff(expected["times"]) > 0
            if (np.abs(np.diff(shifts[-1])[forward]) > (0.0011 if expected["type"] == "video" else 0.02)).any():
                yield f"{name} times"
        if expected["type"] != "video":
            yield from [f"{name} content"] * (actual["content"] != expected["content"])
            continue
        if any("loses bit depth" in note for note in notes):
            expected["properties"]["pixel format"] = re.sub(r"\d+le$", "", expected["properties"]["pixel format"])
        yield from (
            f"{name} {k}: {v} became {actual['properties'][k]}"
            for k, v in expected["properties"].items()
            if actual["properties"][k] != v
        )
        if (psnr := cv2.PSNR(np.vstack(expected["content"]), np.vstack(baseline[match]["content"]))) < MIN_PSNR:
            yield f"{name} scores {psnr:.1f} dB at strength 0"
    for end in (0, -1):
        if np.ptp([shift[end] for shift in shifts]) > 0.02:
            yield "sync"
    if abs(shifts[0][0]) > 0.0011:
        yield f"the start moved by {shifts[0][0]:.3f} s"


def compare_images(source, output, baseline_path, _notes):
    with Image.open(source) as expected, Image.open(output) as actual, Image.open(baseline_path) as baseline:
        getters = {"size": lambda i: i.size, "mode": lambda i: i.mode, "EXIF": lambda i: dict(i.getexif())}
        getters["profile"] = lambda image: image.info.get("icc_profile")
        getters["depth"] = lambda image: image.format == "PNG" and cv2.imread(image.filename, -1).dtype
        getters["alpha"] = lambda image: "A" in image.mode and image.getchannel("A").tobytes()
        yield from (name for name, getter in getters.items() if getter(expected) != getter(actual))
        if (psnr := cv2.PSNR(np.asarray(expected), np.asarray(baseline))) < MIN_PSNR:
            yield f"scores {psnr:.1f} dB at strength 0"


def check_file(source, directory):
    """Return the faults, and the encoder and notes that the user would see."""
    output, baseline_path = directory / f"out{source.suffix}", directory / f"baseline{source.suffix}"
    expected_error = next((message for part, message in EXPECTED_ERRORS.items() if part in source.name), None)
    for path, strength in ((baseline_path, 0), (output, 1)):
        try:
            summary = vidshadow.process(source, path, strength=strength, quality="balanced" if strength else "fast")
        except vidshadow.DamagedInput as error:
            summary = error.summary
        except vidshadow.VidshadowError as error:
            return [] if expected_error and expected_error in str(error) else [str(error)], ["refused"]
    faults = list(
        (compare_images if source.suffix.lower() in IMAGE_SUFFIXES else compare_videos)(
            source, output, baseline_path, summary.notes
        )
    )
    if expected_error or bool(summary.damage) != any(part in source.name for part in CORRUPT_FILES):
        faults.append(f"the wrong outcome: {summary.damage}")
    return faults, [summary.encoder, *summary.notes]


def main(directory, *name_parts):
    files = [
        p
        for p in sorted(Path(directory).iterdir())
        if p.suffix != ".md" and any(s in p.name for s in name_parts or [""])
    ]
    failure_count = 0
    for source in files:
        with tempfile.TemporaryDirectory() as temporary_directory:
            faults, notes = check_file(source, Path(temporary_directory))
        failure_count += bool(faults)
        print("FAIL" if faults else "ok  ", source.name, "|", "; ".join(faults or notes), flush=True)
    print(f"{len(files) - failure_count} passed, {failure_count} failed")
    return failure_count


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    sys.exit(main(*sys.argv[1:]))
