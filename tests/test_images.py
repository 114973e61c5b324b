"""Still images keep their pixels, depth and metadata."""

import cv2
import numpy as np
import pytest
import tifffile
from media_helpers import assert_refused, create_scene, process_file, run_cli
from PIL import Image, ImageCms, ImageOps
from synthetic_scenes import compute_removal_ratio

import vidshadow
from vidshadow.media.images import read_image, select_image_format, write_image

SHADOWED, LIT, MASK = create_scene((480, 270))
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
NOISE_16_BIT = np.random.default_rng(0).integers(0, 65536, (30, 50, 3), np.uint16)
NOISE_8_BIT = (NOISE_16_BIT >> 8).astype(np.uint8)
MAKE, ORIENTATION, ARTIST, EXIF_IFD, DATE_TAKEN = 271, 274, 315, 0x8769, 0x9003
GEO_TAGS = [
    (33550, "d", 3, (0.5, 0.5, 0.0), True),
    (33922, "d", 6, (0.0, 0.0, 0.0, 500000.125, 4649776.0, 0.0), True),
    (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633), True),
    (34737, "s", 0, "WGS 84|", True),
    (42113, "s", 0, "0", True),
]


def create_exif(orientation):
    exif = Image.Exif()
    exif.update({MAKE: "Maker", ORIENTATION: orientation})
    exif.get_ifd(EXIF_IFD)[DATE_TAKEN] = "2020:01:02 03:04:05"
    return exif.tobytes()


def transcode_image(source, suffix=None):
    """Read and write `source` unchanged. Return the output path and the notes."""
    output = source.with_name(f"out{suffix or source.suffix}")
    return output, write_image(read_image(source), output, select_image_format(output))


@pytest.mark.usefixtures("prepared_cache")
@pytest.mark.parametrize("suffix", [".JPG", ".png", ".webp", ".tif", ".heic", ".avif"])
def test_rotated_photo_loses_its_shadow_and_keeps_its_metadata(tmp_path, suffix):
    Image.fromarray(np.rot90(SHADOWED)).save(
        source := tmp_path / f"in{suffix}", exif=create_exif(6), icc_profile=PROFILE
    )
    with Image.open(process_file(source)[0]) as output:
        exif = output.getexif()
        assert (exif[MAKE], exif.get_ifd(EXIF_IFD)[DATE_TAKEN]) == ("Maker", "2020:01:02 03:04:05")
        assert output.info["icc_profile"] == PROFILE
        assert compute_removal_ratio(SHADOWED, np.array(ImageOps.exif_transpose(output)), LIT, MASK) > 0.7


def test_jpeg_is_saved_with_its_own_quantization_tables(tmp_path):
    Image.fromarray(SHADOWED).save(source := tmp_path / "in.jpg", quality=80)
    before, after = Image.open(source), Image.open(transcode_image(source)[0])
    assert after.quantization == before.quantization
    assert cv2.PSNR(np.array(before), np.array(after)) > 48


def test_lossless_webp_stays_lossless(tmp_path):
    Image.fromarray(NOISE_8_BIT).save(source := tmp_path / "in.webp", lossless=True, exif=create_exif(1))
    assert np.array_equal(Image.open(transcode_image(source)[0]), NOISE_8_BIT)


@pytest.mark.usefixtures("prepared_cache")
@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "CMYK", "I;16"])
def test_mode_is_preserved(tmp_path, mode):
    is_16_bit = mode == "I;16"
    image = Image.fromarray(SHADOWED[..., 1] * np.uint16(257)) if is_16_bit else Image.fromarray(SHADOWED).convert(mode)
    if "A" in mode:
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save(source := tmp_path / ("in.tif" if mode == "CMYK" else "in.png"))
    output = Image.open(process_file(source, matte=tmp_path / "matte.png")[0])
    is_equal = np.array(output) == np.array(image)
    assert output.mode == mode
    assert is_equal[np.array(Image.open(tmp_path / "matte.png")) == 0].all()
    assert not is_equal[MASK > 0.9].all()
    assert "A" not in mode or is_equal[..., -1].all()


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bit_color_keeps_its_depth_and_profile(tmp_path, suffix):
    tifffile.imwrite(
        source := tmp_path / "in.tif", NOISE_16_BIT, iccprofile=PROFILE, extratags=[(MAKE, "s", 1, "Maker", True)]
    )
    output, notes = transcode_image(source, suffix)
    assert np.array_equal(cv2.imread(str(output), cv2.IMREAD_UNCHANGED)[..., ::-1], NOISE_16_BIT)
    assert (Image.open(output).info["icc_profile"], Image.open(output).getexif()[MAKE]) == (PROFILE, "Maker")
    assert notes == []


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"tile": (16, 16)}])
@pytest.mark.parametrize("pixels", [NOISE_8_BIT, NOISE_16_BIT], ids=["8", "16"])
def test_planar_tiff_is_read_exactly(tmp_path, pixels, options):
    planes = pixels.transpose(2, 0, 1)
    tifffile.imwrite(source := tmp_path / "in.tif", planes, photometric="rgb", planarconfig="separate", **options)
    assert np.array_equal(tifffile.imread(transcode_image(source)[0]), pixels)


def test_planar_lzw_tiff_is_read_exactly(tmp_path):
    def compress_plane(plane):
        Image.fromarray(plane).save(path := tmp_path / "plane.tif", compression="tiff_lzw")
        with tifffile.TiffFile(path) as file:
            (offset,), (size,) = file.pages.first.dataoffsets, file.pages.first.databytecounts
        return path.read_bytes()[offset : offset + size]

    # tifffile cannot write LZW, so it stores compressed strips under another label, which is then replaced.
    strips = map(compress_plane, cv2.split(NOISE_16_BIT))
    options = {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib", "rowsperstrip": 30}
    tifffile.imwrite(source := tmp_path / "in.tif", strips, shape=(3, 30, 50), dtype=np.uint16, **options)
    with tifffile.TiffFile(source, mode="r+") as file:
        file.pages.first.tags["Compression"].overwrite(tifffile.COMPRESSION.LZW)
    assert np.array_equal(np.dstack(read_image(source).planes), NOISE_16_BIT)


@pytest.mark.parametrize("planar_configuration", ["contig", "separate"])
def test_rotated_16_bit_tiff_is_displayed_upright(tmp_path, planar_configuration):
    stored = np.rot90(NOISE_16_BIT)
    stored = stored.transpose(2, 0, 1) if planar_configuration == "separate" else stored
    options = {
        "photometric": "rgb",
        "planarconfig": planar_configuration,
        "extratags": [(ORIENTATION, "H", 1, 6, True)],
    }
    tifffile.imwrite(source := tmp_path / "in.tif", stored, **options)
    assert np.array_equal(read_image(source).to_rgb_array(), NOISE_8_BIT)
    assert np.array_equal(ImageOps.exif_transpose(Image.open(transcode_image(source, ".png")[0])), NOISE_8_BIT)


@pytest.mark.parametrize("pixels", [NOISE_8_BIT, NOISE_16_BIT], ids=["8", "16"])
def test_geotiff_with_overviews_keeps_its_georeferencing(tmp_path, pixels):
    with tifffile.TiffWriter(source := tmp_path / "in.tif") as writer:
        writer.write(pixels, extratags=GEO_TAGS, metadata=None)
        writer.write(pixels[::2, ::2], subfiletype=1, metadata=None)
    output, notes = transcode_image(source)
    with tifffile.TiffFile(output) as file:
        assert [file.pages.first.tags[tag[0]].value for tag in GEO_TAGS] == [tag[3] for tag in GEO_TAGS]
        assert np.array_equal(file.asarray(), pixels)
    assert "overviews" in notes[0]
    assert "the georeferencing is dropped" in transcode_image(source, ".png")[1][-1]


def test_multi_page_tiff_is_refused(tmp_path):
    tifffile.imwrite(source := tmp_path / "in.tif", np.stack([NOISE_8_BIT] * 2))
    with pytest.raises(vidshadow.VidshadowError, match="several pages"):
        read_image(source)


@pytest.mark.parametrize("pixels", [NOISE_8_BIT, NOISE_16_BIT], ids=["8", "16"])
def test_non_ascii_tiff_text_and_xmp_are_preserved(tmp_path, pixels):
    expected = {ARTIST: "Zoë Müller 写真".encode(), 270: "Größe".encode(), 700: b"<x:xmpmeta/>"}
    extra_tags = [(ARTIST, "s", 0, expected[ARTIST], True), (700, "B", 12, expected[700], True)]
    tifffile.imwrite(
        source := tmp_path / "in.tif", pixels, description=expected[270], metadata=None, extratags=extra_tags
    )
    with tifffile.TiffFile(transcode_image(source)[0]) as file:
        values = {tag: file.pages.first.tags[tag].value for tag in expected}
    assert {tag: value.encode() if isinstance(value, str) else value for tag, value in values.items()} == expected


def test_oversized_xmp_is_kept_in_png_and_named_in_jpeg(tmp_path):
    xmp = b"<x:xmpmeta>" + b"<rdf:li/>" * 200_000 + b"</x:xmpmeta>"
    Image.fromarray(NOISE_8_BIT).save(source := tmp_path / "in.webp", xmp=xmp)
    png_path, notes = transcode_image(source, ".png")
    assert (read_image(png_path).metadata["xmp"], notes) == (xmp, [])
    output, notes = transcode_image(source, ".jpg")
    assert Image.open(output).size == (50, 30)
    assert notes == ["the XMP is dropped, as it is too large for JPEG: .png can hold it"]


@pytest.mark.parametrize(("suffix", "width"), [(".webp", 16384), (".heic", 20000), (".jpg", 66000)])
def test_image_wider_than_the_output_format_allows_is_a_clear_error(tmp_path, suffix, width):
    Image.new("RGB", (width, 16)).save(source := tmp_path / "in.png")
    with pytest.raises(vidshadow.VidshadowError, match=f"cannot write a {width}x16 image .* use .png"):
        transcode_image(source, suffix)


@pytest.mark.parametrize(("suffix", "pixels"), [(".tif", NOISE_8_BIT), (".tif", NOISE_16_BIT), (".png", NOISE_16_BIT)])
def test_corrupt_image_is_one_error_without_library_logs(tmp_path, capfd, suffix, pixels):
    cv2.imwrite(str(source := tmp_path / f"in{suffix}"), pixels)
    data = source.read_bytes()
    source.write_bytes(data[:100] + b"\xff" * 2000 + data[2100:])
    with pytest.raises(vidshadow.VidshadowError, match="cannot read"):
        read_image(source)
    assert capfd.readouterr().err == ""


@pytest.mark.usefixtures("prepared_cache")
def test_format_is_detected_by_content_and_compared_in_display_orientation(tmp_path):
    Image.fromarray(np.rot90(SHADOWED)).save(source := tmp_path / "really-png.jpg", "PNG", exif=create_exif(6))
    comparison = np.array(ImageOps.exif_transpose(Image.open(process_file(source, ".png", compare=True)[0])))
    assert np.array_equal(comparison[:, :480], SHADOWED)
    assert compute_removal_ratio(SHADOWED, comparison[:, 480:], LIT, MASK) > 0.7


def test_truncated_photo_is_an_error_and_writes_nothing(tmp_path):
    Image.fromarray(SHADOWED).save(source := tmp_path / "in.jpg")
    source.write_bytes(source.read_bytes()[:5000])
    assert_refused(run_cli("process", source), "truncated")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("side", [11000, 20000])
def test_photo_over_the_size_limit_is_refused(tmp_path, side):
    Image.new("1", (side, side)).save(source := tmp_path / "in.png")
    with pytest.raises(vidshadow.VidshadowError, match="120 megapixels"):
        vidshadow.process(source)
