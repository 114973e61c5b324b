"""Ranks the encoders and pixel formats for a video track by how much of it they preserve in a given container."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field

import av

from vidshadow.config import Encoding
from vidshadow.errors import VidshadowError
from vidshadow.media.containers import PROGRAM_STREAMS, OutputFormat
from vidshadow.media.pixel_formats import TRANSFERS, PixelFormatInfo, get_format_info, unpack_side_data


@dataclass(frozen=True)
class EncoderDefaults:
    options: dict[str, str] = field(default_factory=dict)
    """The options for visually lossless output."""
    lossless_options: dict[str, str] | None = None
    """None if the encoder has no lossless mode."""


X264 = EncoderDefaults({"crf": "18", "preset": "veryfast"}, {"qp": "0", "preset": "veryfast"})
FIXED_QUANTIZER = EncoderDefaults({"flags": "+qscale", "global_quality": "236", "qmin": "2", "qmax": "2"})
VP9_OPTIONS = {"b": "0", "cpu-used": "5", "row-mt": "1"}
ENCODER_DEFAULTS = {
    "libx264": X264,
    "libx264rgb": X264,
    "libx265": EncoderDefaults(
        {"crf": "18", "preset": "superfast"}, {"preset": "superfast", "x265-params": "lossless=1"}
    ),
    "libvpx-vp9": EncoderDefaults({**VP9_OPTIONS, "crf": "18"}, {**VP9_OPTIONS, "lossless": "1"}),
    # VP8 has no constant-quality mode: its bit rate is a ceiling.
    "libvpx": EncoderDefaults({"crf": "6", "b": "200M", "qmax": "10", "cpu-used": "4", "auto-alt-ref": "0"}),
    "libsvtav1": EncoderDefaults({"crf": "22", "preset": "9"}),
    **dict.fromkeys(("libwebp", "libwebp_anim"), EncoderDefaults({"quality": "92"}, {"lossless": "1"})),
    # With the default macroblock decision, this encoder skips some blocks that change from black to white.
    "msmpeg4": EncoderDefaults({**FIXED_QUANTIZER.options, "mbd": "rd"}),
    "exr": EncoderDefaults({"compression": "zip16"}, {"compression": "zip16"}),
    # The profile or the palette sets the quality of these.
    **dict.fromkeys(("prores", "prores_aw", "prores_ks", "dnxhd", "dvvideo", "cfhd", "gif"), EncoderDefaults()),
    "wrapped_avframe": EncoderDefaults(lossless_options={}),
}
RATE_CONTROL_OPTIONS = {"b", "crf", "cq", "qp", "global_quality"}
CODEC_ALIASES = {
    "h264": "libx264",
    "hevc": "libx265",
    "h265": "libx265",
    "vp9": "libvpx-vp9",
    "av1": "libsvtav1",
    "prores": "prores_ks",
    "dnxhr": "dnxhd",
}
INTERMEDIATE_CODECS = {"prores", "dnxhd", "ffv1", "qtrle", "utvideo", "mjpeg"}
"""An input in one of these keeps its codec, in the containers that are used for editing."""

DEFAULT_ENCODERS = {
    "mp4": ["libx264", "libx265", "libvpx-vp9"],
    "mov": ["libx264", "libx265", "prores_ks", "png"],
    "matroska": ["libx264", "libx265", "libvpx-vp9", "ffv1"],
    "webm": ["libvpx-vp9"],
    "avi": ["libx264", "ffv1"],
    "asf": ["wmv2"],
    "mpegts": ["libx264", "libx265"],
    **{name: ["libvpx"] for name in ("ogg", "ogv")},
    **{name: ["libx264"] for name in ("flv", "3gp", "3g2", "rtsp", "nut")},
    **{name: ["mpeg2video"] for name in PROGRAM_STREAMS},
}
IMAGE_ENCODERS = {".jpg": "mjpeg", ".jpeg": "mjpeg", ".tif": "tiff", ".tga": "targa", ".jp2": "jpeg2000"}
DELIVERY_ENCODERS = ("libx264", "libx265", "libvpx-vp9", "libsvtav1")
PRORES_PROFILES = {"Proxy": "proxy", "LT": "lt", "Standard": "standard", "XQ": "4444xq"}
PRORES_444_PROFILES = ("4444", "4444xq", "4", "5")
LOSS_PRIORITY = ("alpha", "bit depth", "chroma detail", "HDR10 data")


@dataclass(frozen=True)
class EncoderCandidate:
    encoder: str
    pixel_format: str
    options: dict[str, str]
    losses: tuple[str, ...]
    """The members of `LOSS_PRIORITY` that it does not preserve."""


def list_encoder_candidates(
    video: av.VideoFrame, output_format: OutputFormat, source_codec: str = "", source_profile: str | None = None
) -> list[EncoderCandidate]:
    """Return the candidates for frames like `video`, best first. A muxer or encoder may still reject any of them."""
    source, encoding, ranked = get_format_info(video), output_format.encoding, []
    for order, requested_name in enumerate(_list_encoder_names(video, source_codec, output_format)):
        codec = find_encoder(requested_name)
        name, defaults = codec.name, get_encoder_defaults(codec)
        if encoding.lossless and defaults.lossless_options is None:
            continue
        for pixel_format in _list_pixel_formats(codec, video, output_format):
            target = PixelFormatInfo.from_name(pixel_format)
            losses = _list_losses(video, target, name, is_same_codec=codec.canonical_name == source_codec)
            is_converted = source.is_rgb != target.is_rgb or source.is_gray != target.is_gray
            if encoding.lossless and (is_converted or set(losses) - {"HDR10 data"}):
                continue
            # RGB that must become YUV uses 4:2:0, which every player supports.
            chroma_shifts = (1, 1) if is_converted and name in DELIVERY_ENCODERS else source.chroma_shifts
            rank = (
                [loss in losses for loss in LOSS_PRIORITY],
                target.chroma_shifts != chroma_shifts,
                order,
                target.has_alpha > source.has_alpha,
                abs(target.bits - source.bits),
                is_converted,
                pixel_format != video.format.name,
                pixel_format.startswith("nv"),
            )
            options = _build_options(name, defaults, target, video, source_profile, encoding)
            ranked.append((rank, EncoderCandidate(name, pixel_format, options, losses)))
    candidates = [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]
    if not (candidates and encoding.codec_options):
        return candidates
    # Options belong to one encoder, so another must not be substituted when it rejects them.
    _check_option_names(candidates[0].encoder, encoding.codec_options)
    return [candidate for candidate in candidates if candidate.encoder == candidates[0].encoder]


def find_encoder(name: str) -> av.Codec:
    """Return the video encoder for a codec or encoder name, or raise `VidshadowError` with similar names."""
    if codec := _try_find_encoder(CODEC_ALIASES.get(name.lower(), name.lower())):
        return codec
    known_names = {*CODEC_ALIASES, *filter(_try_find_encoder, av.codecs_available)}
    advice = _suggest_names(name, known_names) or ": use h264, hevc, vp9, av1, prores or an FFmpeg encoder name"
    raise VidshadowError(f"there is no video encoder called {name}{advice}")


def get_encoder_defaults(codec: av.Codec) -> EncoderDefaults:
    if codec.name in ENCODER_DEFAULTS:
        return ENCODER_DEFAULTS[codec.name]
    if codec.lossless and not codec.lossy:
        return EncoderDefaults(lossless_options={})
    if codec.wrapper_name:
        hardware_options = {"nvenc": {"cq": "19", "b": "0"}, "qsv": {"global_quality": "19"}}
        return EncoderDefaults(hardware_options.get(codec.wrapper_name, {}))
    # FFmpeg's native lossy encoders would otherwise run at 200 kbit/s.
    return FIXED_QUANTIZER


def _try_find_encoder(name: str) -> av.Codec | None:
    try:
        codec = av.Codec(name, "w")
    except ValueError:
        return None
    return codec if codec.type == "video" else None


def _suggest_names(name: str, known_names: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name.lower(), sorted(known_names))
    return f": did you mean {' or '.join(matches)}?" if matches else ""


def _check_option_names(encoder: str, names: Iterable[str]) -> None:
    supported = av.CodecContext.create(encoder, "w").supported_options
    known_names = {option.name for option in (*supported.generic, *supported.private)}
    for name in names:
        if name not in known_names:
            raise VidshadowError(
                f"the encoder {encoder} has no option called {name}{_suggest_names(name, known_names)}"
            )


def _list_encoder_names(video: av.VideoFrame, source_codec: str, output_format: OutputFormat) -> list[str]:
    container, encoding, suffix = output_format.container, output_format.encoding, output_format.suffix.lower()
    if encoding.codec:
        return [encoding.codec]
    if container == "image2":
        return [IMAGE_ENCODERS.get(suffix, suffix[1:])]
    if container in DEFAULT_ENCODERS:
        names = DEFAULT_ENCODERS[container].copy()
    else:
        with av.open(f"file:x{suffix}", "w", container) as output:
            names = [output.default_video_codec]
    source = get_format_info(video)
    if "libx265" in names and (video.color_trc in TRANSFERS or (source.bits > 8 and not source.is_rgb)):
        names.insert(0, "libx265")
    if "libx264" in names and source.is_rgb and (source_codec == "h264" or encoding.lossless):
        names.insert(0, "libx264rgb")
    is_intermediate = source_codec in INTERMEDIATE_CODECS and container in ("mov", "matroska", "mxf", "avi")
    if (
        (is_intermediate or (source_codec, container) == ("mpeg4", "avi"))
        and encoding.crf is None
        and not encoding.preset
    ):
        names.insert(0, source_codec)
    return list(dict.fromkeys(names))


def _list_pixel_formats(codec: av.Codec, video: av.VideoFrame, output_format: OutputFormat) -> list[str]:
    if codec.name == "gif":
        return ["pal8"]
    encoding, names = output_format.encoding, []
    prores_profile = encoding.codec_options.get("profile") if codec.canonical_name == "prores" else None
    for pixel_format in codec.video_formats or [video.format]:
        if not pixel_format.components or pixel_format.has_palette:
            continue
        target = PixelFormatInfo.from_name(pixel_format.name)
        if target.is_gray and not get_format_info(video).is_gray:
            continue
        # Few players support RGB in these codecs, and MP4 cannot store their alpha.
        if codec.name in DELIVERY_ENCODERS and (
            (target.is_rgb and not encoding.lossless) or (target.has_alpha and output_format.container == "mp4")
        ):
            continue
        # The encoder would write any subsampling under any profile's tag.
        if prores_profile and (prores_profile in PRORES_444_PROFILES) != (target.chroma_shifts == (0, 0)):
            continue
        names.append(pixel_format.name)
    return names


def _list_losses(
    video: av.VideoFrame, target: PixelFormatInfo, encoder: str, *, is_same_codec: bool
) -> tuple[str, ...]:
    source = get_format_info(video)
    is_subsampled = any(new > old for new, old in zip(target.chroma_shifts, source.chroma_shifts, strict=True))
    losses = {
        "alpha": source.has_alpha > target.has_alpha,
        # ProRes 4444 decodes to 12 bits, and its encoder takes 10.
        "bit depth": target.bits < source.bits and not (is_same_codec and encoder == "prores_ks"),
        "chroma detail": is_subsampled and not (source.is_rgb or source.is_gray),
        "HDR10 data": bool(_format_hdr10_parameters(video)) and encoder != "libx265",
    }
    return tuple(loss for loss, is_lost in losses.items() if is_lost)


def _build_options(
    encoder: str,
    defaults: EncoderDefaults,
    target: PixelFormatInfo,
    video: av.VideoFrame,
    source_profile: str | None,
    encoding: Encoding,
) -> dict[str, str]:
    options = dict((defaults.lossless_options if encoding.lossless else defaults.options) or {})
    quality_option, user_options = "cq" if "cq" in options else "crf", dict(encoding.codec_options)
    if RATE_CONTROL_OPTIONS & user_options.keys():
        # The default quality would take precedence over a bit rate.
        overridden = {"crf", "cq", "qmin", "qmax"} | ({"flags", "global_quality"} if "b" in user_options else set())
        options = {key: value for key, value in options.items() if key not in overridden}
    if encoding.crf is not None:
        options[quality_option] = f"{encoding.crf:g}"
    if encoding.preset:
        options["preset"] = encoding.preset
    is_444 = target.chroma_shifts == (0, 0)
    if encoder == "libx265":
        parameters = [options.get("x265-params"), *_format_hdr10_parameters(video), user_options.pop("x265-params", "")]
        options["x265-params"] = ":".join(filter(None, ["log-level=none", *parameters]))
    elif encoder == "prores_ks":
        is_xq = source_profile == "XQ"
        options["profile"] = "4444" if is_444 and not is_xq else PRORES_PROFILES.get(source_profile or "", "hq")
    elif encoder == "dnxhd":
        options["profile"] = "dnxhr_444" if is_444 else "dnxhr_hqx" if target.bits > 8 else "dnxhr_hq"
    return options | user_options


def _format_hdr10_parameters(video: av.VideoFrame) -> list[str]:
    """Return the frame's mastering display and content light levels as x265 parameters."""
    parameters = []
    if (display := unpack_side_data(video, "MASTERING_DISPLAY_METADATA", "=22i")) and all(display[20:]):
        values = [
            numerator / denominator for numerator, denominator in zip(display[:20:2], display[1:20:2], strict=True)
        ]
        red, green, blue, white = (f"({values[i] * 50000:.0f},{values[i + 1] * 50000:.0f})" for i in range(0, 8, 2))
        luminance = f"({values[9] * 1e4:.0f},{values[8] * 1e4:.0f})"
        parameters.append(f"master-display=G{green}B{blue}R{red}WP{white}L{luminance}")
    if light_levels := unpack_side_data(video, "CONTENT_LIGHT_LEVEL", "=2I"):
        parameters.append(f"max-cll={light_levels[0]},{light_levels[1]}")
    return parameters
