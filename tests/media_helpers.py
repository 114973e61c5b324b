"""Writes and reads real media files for the tests."""

import socket
import subprocess
import sys
import time
from fractions import Fraction

import av
import numpy as np
import synthetic_scenes

import vidshadow
from vidshadow.config import Encoding, TimeRange
from vidshadow.media.frames import Frame
from vidshadow.media.outputs import open_video_writer
from vidshadow.media.reader import open_video_reader

SIZE = (320, 180)
COMMAND = [sys.executable, "-m", "vidshadow"]
TIMEOUT_SECONDS = 900
"""Only ends a hung test. The clock also runs while a virtual machine is paused, which can last several minutes."""


def run_cli(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], **{"capture_output": True, "text": True, "timeout": TIMEOUT_SECONDS} | options
    )


def start_cli(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes | options)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.03)
    return result


def process_file(input_path, suffix=None, **options):
    """Run `vidshadow.process` to out.SUFFIX beside `input_path`. Return the output path and the summary."""
    output_path = input_path.with_name(f"out{suffix or input_path.suffix}")
    return output_path, vidshadow.process(input_path, output_path, **{"quality": "fast"} | options)


def transcode_file(input_path, suffix=None, *, start=0, duration=None, output_path=None, **encoding):
    """Copy a reader to a writer, which equals `process_file` at strength 0 without loading the networks.

    Return the output path and the notes. A corrupt input fails the test.
    """
    output_path = output_path or input_path.with_name(f"out{suffix or input_path.suffix}")
    with (
        open_video_reader(input_path, TimeRange(start, duration)) as reader,
        open_video_writer(output_path, reader, Encoding(**encoding), overwrite=True) as writer,
    ):
        for item in reader:
            writer.write(item.make_writable_planar()[0] if isinstance(item, Frame) else item)
    assert reader.corruption_message is None
    return output_path, writer.notes


def assert_refused(result, cause):
    assert result.returncode == 1
    lines = [line for line in result.stderr.splitlines() if not line.startswith("progress:")]
    assert len(lines) == 1, result.stderr
    assert lines[0].startswith("error: ")
    assert cause in result.stderr


def create_scene(size=SIZE, at=0.5):
    """Return a shadowed image, its shadow-free version, and the mask of the shadow, which is centered at x = `at`."""
    lit, mask = synthetic_scenes.create_paving(size), synthetic_scenes.create_hand_mask(size, (at, 0.45))
    return synthetic_scenes.apply_shadow(lit, mask), lit, mask


def create_frames(frame_count, size=SIZE):
    """Return RGB images of a shadow that moves to the right."""
    lit = synthetic_scenes.create_paving(size)
    positions = [(0.3 + 0.01 * (index % 40), 0.45) for index in range(frame_count)]
    return [synthetic_scenes.apply_shadow(lit, synthetic_scenes.create_hand_mask(size, xy)) for xy in positions]


def create_numbered_frames(frame_count, size=(64, 48)):
    """Return RGB images that show their index in binary, as eight black or white columns."""
    bits = np.unpackbits(np.arange(frame_count, dtype=np.uint8)[:, None], axis=1) * np.uint8(255)
    return [np.tile(np.repeat(row, size[0] // 8)[:, None], (size[1], 1, 3)) for row in bits]


def get_frame_number(frame):
    """Return the index that a decoded frame of `create_numbered_frames` shows."""
    row = to_rgb(frame)[frame.height // 2, frame.width // 16 :: frame.width // 8, 1]
    return int(np.packbits(row > 127)[0])


def write_video(
    path,
    frames=5,
    *,
    codec="libx264",
    pix_fmt="yuv420p",
    rate=25,
    times=None,
    options=None,
    muxing=None,
    prepare=None,
    **encoder_attributes,
):
    """Write RGB or RGBA `frames`, or that many of `create_frames`. `times` are in milliseconds.

    `prepare(container, video_stream)` may change either before the header is written, and return packets to add.
    """
    frames = create_frames(frames) if isinstance(frames, int) else frames
    with av.open(f"file:{path}", "w", options=muxing) as output:
        stream = output.add_stream(
            codec, rate, options or ({"x265-params": "log-level=none"} if "265" in codec else {})
        )
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt = pix_fmt
        stream.cctx.time_base = stream.time_base = 1 / Fraction(1000 if times else rate)
        for name, value in encoder_attributes.items():
            setattr(stream.cctx, name, value)
        packets = (prepare(output, stream) if prepare else None) or []
        matrix = {1: 1, 9: 9}.get(encoder_attributes.get("colorspace"), 5)
        color_range = encoder_attributes.get("color_range", 0)
        for index, image in enumerate(frames):
            image_format = {3: "rgb24", 4: "rgba"}[image.shape[2]] if image.itemsize == 1 else "rgb48le"
            frame = av.VideoFrame.from_ndarray(image, image_format)
            frame = frame.reformat(format=pix_fmt, dst_colorspace=matrix, dst_color_range=color_range)
            frame.pts, frame.time_base = times[index] if times else index, stream.cctx.time_base
            packets += stream.encode(frame)
        packets += stream.encode()
        output.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * Fraction(packet.time_base)))
    return path


def add_audio(
    output, codec="aac", seconds=0.2, begin=0, *, sample_rate=48000, chunk_size=None, silent_seconds=0, **tags
):
    """Add a stereo stream with a tone, and return its packets. `chunk_size` is the sample count of a PCM packet."""
    stream = output.add_stream(codec, sample_rate)
    stream.cctx.layout = "stereo"
    if codec.startswith("wma"):
        stream.cctx.bit_rate = 128000
    stream.metadata.update(tags)
    tone = 0.3 * np.sin(np.arange(int(sample_rate * seconds), dtype=np.float32) / 9)
    tone[: int(silent_seconds * sample_rate)] = 0
    packets, chunk_size = [], chunk_size or len(tone)
    for offset in range(0, len(tone), chunk_size):
        frame = av.AudioFrame.from_ndarray(np.stack([tone[offset : offset + chunk_size]] * 2), "fltp", "stereo")
        frame.sample_rate, frame.time_base = sample_rate, Fraction(1, sample_rate)
        frame.pts = int(begin * sample_rate) + offset
        packets += stream.encode(frame)
    return [*packets, *stream.encode()]


def with_audio(codec="aac", seconds=0.2, begin=0, **options):
    """Return a `prepare` callback for `write_video`."""
    return lambda output, _: add_audio(output, codec, seconds, begin, **options)


def create_packet(stream, data, pts=0, duration=0):
    """`pts` and `duration` are in milliseconds."""
    packet = av.Packet(data)
    packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 1000), True
    packet.pts, packet.dts, packet.duration = pts, pts, duration
    return packet


def add_subtitles(output, cues):
    """Add a SubRip stream with (start, end, text) `cues` in milliseconds, and return its packets."""
    stream = output.add_mux_stream("subrip")
    return [create_packet(stream, text.encode(), start, end - start) for start, end, text in cues]


def read_subtitles(path):
    """Return the (start, end, text) of each cue of the first subtitle stream, in milliseconds."""
    with av.open(f"file:{path}") as container:
        return [
            (round(packet.pts * scale), round((packet.pts + packet.duration) * scale), cue.dialogue.decode())
            for packet in container.demux(subtitles=0)
            if packet.size and (scale := 1000 * Fraction(packet.time_base))
            for cue in packet.decode()
        ]


def decode_frames(path, track=0):
    with av.open(f"file:{path}") as container:
        return list(container.decode(video=track))


def to_rgb(frame):
    return frame.to_ndarray(format="rgb24")


def get_planes(frame):
    dtype = np.uint8 if frame.format.components[0].bits <= 8 else np.uint16
    return [np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width] for plane in frame.planes]


def read_packets(path, **selector):
    """Return the time and the data of each packet."""
    with av.open(f"file:{path}") as container:
        return [
            (round(float(p.pts * Fraction(p.time_base)), 3), bytes(p)) for p in container.demux(**selector) if p.size
        ]


def read_frame_times(path, track=0):
    return [round(frame.time, 3) for frame in decode_frames(path, track)]


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
