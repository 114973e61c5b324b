"""A plain PyAV transcode, which is the baseline for speed measurements, and the FFmpeg build's capabilities."""

from pathlib import Path

import av
from av.video.frame import PictureType

from vidshadow.media.codecs import CODEC_ALIASES, X264
from vidshadow.media.timestamps import to_fraction


def transcode_baseline(
    source: Path, output: Path, size: tuple[int, int] | None = None, passes: int = 1, pixel_format: str | None = None
) -> int:
    """Transcode `source`, repeated `passes` times, with the default H.264 options. Return the frame count."""
    frame_count = 0
    with av.open(output, "w") as target:
        for _ in range(passes):
            with av.open(source) as container:
                stream = container.streams.video[0]
                stream.cctx.thread_type = "AUTO"
                if not frame_count:
                    rate = to_fraction(stream.guessed_rate or 25)
                    output_stream = target.add_stream("libx264", rate, X264.options)
                    output_stream.cctx.width, output_stream.cctx.height = size or (
                        stream.cctx.width,
                        stream.cctx.height,
                    )
                    output_stream.cctx.pix_fmt, output_stream.cctx.thread_type = (
                        pixel_format or stream.cctx.pix_fmt or "yuv420p",
                        "AUTO",
                    )
                for frame in container.decode(stream):
                    frame.pts, frame.time_base, frame.pict_type = frame_count, 1 / rate, PictureType.NONE
                    target.mux(output_stream.encode(frame))
                    frame_count += 1
        target.mux(output_stream.encode(None))
    return frame_count


def get_ffmpeg_info() -> dict[str, str]:
    encoders = [name for name in dict.fromkeys(CODEC_ALIASES.values()) if name in av.codecs_available]
    return {"PyAV": f"{av.__version__}, FFmpeg {av.ffmpeg_version_info}", "video encoders": ", ".join(encoders)}
