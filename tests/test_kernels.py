"""The Numba and Triton kernels against a float64 reference. Without a GPU, Triton's run in its interpreter."""

import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
import vidshadow_kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from vidshadow_kernels import SampleFormat, numba_support

from vidshadow.image import ColorSpec

BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
# ITU-T T.871.
RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
FORMATS = {
    "yuv420p": (ColorSpec(8, BT709, False), 3, (1, 1)),
    "yuvj422p": (ColorSpec(8, BT601, True), 3, (0, 1)),
    "yuv420p10": (ColorSpec(10, BT2020, False), 3, (1, 1)),
    "yuv444p12": (ColorSpec(12, BT709, False), 3, (0, 0)),
    "yuv410p": (ColorSpec(8, BT601, False), 3, (2, 2)),
    "yuv440p": (ColorSpec(8, BT709, True), 3, (1, 0)),
    "rgb": (ColorSpec(8), 3, (0, 0)),
    "rgb16": (ColorSpec(16), 3, (0, 0)),
    "gray": (ColorSpec(8), 1, (0, 0)),
    "gray10": (ColorSpec(10, None, False), 1, (0, 0)),
}


@pytest.fixture(scope="module", params=["numba", "triton-planar", "triton-interleaved"])
def run_kernel(request):
    """Return a function that calls a kernel on NumPy arrays, or on tensor copies that it then copies back."""
    if request.param == "numba":
        yield lambda kernel, *arguments: kernel(*arguments)
        return
    triton_support = pytest.importorskip("vidshadow_kernels.triton_support")
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def run_on_tensors(kernel, planes, sample_format, *arguments):
        is_interleaved = request.param == "triton-interleaved" and len(planes) == 3 and not sample_format.is_rgb
        padding_bits = 16 - sample_format.max_code_value.bit_length() if is_interleaved else 0
        padding_bits *= planes[0].itemsize - 1
        tensors = [torch.tensor(plane << padding_bits, device=device) for plane in planes]
        if is_interleaved:
            tensors[1:] = torch.tensor(np.dstack(planes[1:]) << padding_bits, device=device).unbind(2)
        converted = [torch.tensor(item, device=device) if isinstance(item, np.ndarray) else item for item in arguments]
        result = kernel(tensors, sample_format, *converted)
        for plane, tensor in zip(planes, tensors, strict=True):
            assert not (tensor.cpu().numpy() % 2**padding_bits).any()
            plane[:] = tensor.cpu().numpy() >> padding_bits
        for array, tensor in zip(arguments, converted, strict=True):
            if isinstance(array, np.ndarray):
                array[:] = tensor.cpu().numpy()
        return None if result is None else result.cpu().numpy()

    with pytest.MonkeyPatch.context() as monkeypatch:
        if device == "cpu":
            # The interpreter's time is proportional to the number of blocks.
            monkeypatch.setattr(triton_support, "BLOCK_SIZE", 2048)
        yield run_on_tensors


def create_planes(format_name, rgb):
    """Encode (H, W, 3) `rgb` as planes with row padding, as decoders return them."""
    color, plane_count, shifts = FORMATS[format_name]
    matrix = color.get_rgb_matrix(plane_count)
    codes = ((rgb - matrix[:, 3]) @ np.linalg.pinv(matrix[:, :3].astype(float)).T).round()
    planes = [codes[..., 0], *(codes[:: 1 << shifts[0], :: 1 << shifts[1], index] for index in range(1, plane_count))]
    planes = [np.pad(plane, ((0, 0), (0, 7))).astype("u1" if color.bits == 8 else "u2")[:, :-7] for plane in planes]
    return planes, SampleFormat(matrix, color.max_code_value, shifts)


def create_constant_residual(depth, offset=(0, 0, 0)):
    return [np.tile(np.float32(values)[:, None, None], (1, 2, 2)) for values in ((1, 0), depth, offset)]


def resize_bilinear(maps, shape):
    return F.interpolate(torch.tensor(maps)[None].double(), tuple(shape), mode="bilinear")[0].numpy()


def compute_reference(planes, sample_format, matte_coefficients, depth, offset, strength, editable_mask):
    """Return the unrounded planes, the matte and the chroma samples' matte, for inputs that do not clip."""
    shape, block = planes[0].shape, [1 << shift for shift in sample_format.chroma_shifts]

    def repeat_blocks(plane):
        return plane.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]

    def compute_delta(index, values, matte):
        plane_depth, plane_offset = resize_bilinear(np.stack([depth[index], offset[index]]), matte.shape)
        return (values + matte * plane_offset) / (1 - matte * plane_depth) - values

    matrix = RGB_TO_YCBCR @ sample_format.rgb_matrix[:, [*range(len(planes)), 3]]
    luma, *chroma = np.moveaxis(
        np.dstack([planes[0], *map(repeat_blocks, planes[1:]), np.ones(shape)]) @ matrix.T, 2, 0
    )
    base, slope = resize_bilinear(matte_coefficients, shape)
    matte = (base + slope * luma).clip(0, 1)
    matte *= (matte > 0.002) * editable_mask / 255
    block_matte = F.avg_pool2d(torch.tensor(matte)[None], block, ceil_mode=True)[0].numpy()
    deltas = [compute_delta(0, luma, matte)]
    for index, values in enumerate(chroma, 1):
        deltas.append(repeat_blocks(compute_delta(index, values[:: block[0], :: block[1]], block_matte)))
    changes = np.moveaxis(strength * np.dstack(deltas) @ np.linalg.pinv(matrix[:, :-1]).T, 2, 0)
    first_change = changes[0] if sample_format.is_rgb else changes[0].clip(0) * (matte > 0)
    changes = [first_change, *changes[1:, :: block[0], :: block[1]]]
    return [plane + change for plane, change in zip(planes, changes, strict=True)], matte, block_matte


@pytest.mark.parametrize("format_name", FORMATS)
@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 999))
def test_apply_matches_the_formula_and_is_bit_exact_outside_the_matte(run_kernel, format_name, seed):
    rng = np.random.default_rng([seed, *format_name.encode()])
    shape = (1, 1) if seed == 0 and format_name == "yuv420p" else tuple(rng.integers(2, 70, 2))
    planes, sample_format = create_planes(format_name, rng.uniform(0.2, 0.35, (*shape, 3)))
    originals = [plane.copy() for plane in planes]
    matte_coefficients = rng.uniform(0, 1, (2, 9, 12)) * [[[1.2]], [[-0.5]]] * (rng.random((9, 12)) < 0.2)
    depth = np.concatenate([rng.uniform(0.2, 0.5, (1, 3, 4)), rng.uniform(-8, 0.4, (2, 3, 4))])
    offset = np.concatenate([rng.uniform(0, 0.03, (1, 3, 4)), rng.uniform(-0.03, 0.03, (2, 3, 4))])
    residual = [maps.astype(np.float32) for maps in (matte_coefficients, depth, offset)]
    editable_mask = rng.choice(np.uint8([0, 100, 255]), shape) if seed else None
    strength, matte_output = rng.uniform(0.2, 1.2), np.zeros(shape, np.uint8)
    expected_planes, matte, block_matte = compute_reference(
        planes, sample_format, *residual, strength, 255 if editable_mask is None else editable_mask
    )

    run_kernel(
        vidshadow_kernels.apply_residual, planes, sample_format, *residual, strength, editable_mask, matte_output
    )

    assert np.abs(matte_output - matte * 255).max() <= 1.01
    assert np.array_equal(matte_output == 0, matte == 0)
    for index, (plane, original, expected) in enumerate(zip(planes, originals, expected_planes, strict=True)):
        assert np.abs(plane - expected).max() <= 0.51 + sample_format.max_code_value * 2e-5
        assert (plane == original)[(block_matte if index else matte) == 0].all()


@pytest.mark.parametrize("format_name", ["yuv420p", "yuv420p10", "rgb", "rgb16"])
def test_neutral_pixels_stay_neutral(run_kernel, format_name):
    planes, sample_format = create_planes(format_name, np.linspace(0, 1, 512).reshape(16, 32, 1).repeat(3, 2))
    originals = [plane.copy() for plane in planes]
    residual = create_constant_residual((0.6, 0.9, -8), (0.01, 0, 0))
    run_kernel(vidshadow_kernels.apply_residual, planes, sample_format, *residual, 0.7)
    assert planes[0].mean() > 1.2 * originals[0].mean()
    for plane, original in zip(planes[1:], originals[1:], strict=True):
        assert np.array_equal(plane, planes[0] if sample_format.is_rgb else original)


@pytest.mark.parametrize("strength", [0.5, 2])
def test_luma_never_decreases_and_is_limited_to_white(run_kernel, strength):
    def apply_to_ramp(depth, offset):
        planes, sample_format = create_planes("yuv420p", np.full((16, 16, 3), (0.5, 0.3, 0.4)))
        planes[0][:] = ramp
        residual = create_constant_residual(depth, offset)
        run_kernel(vidshadow_kernels.apply_residual, planes, sample_format, *residual, strength)
        return planes[0]

    ramp = np.arange(256).reshape(16, 16)
    assert np.array_equal(apply_to_ramp((0, 0, 0), (-0.3, 0, 0)), ramp)
    for chroma_offset in (-0.3, 0.3):
        assert (apply_to_ramp((0, -8, -8), (-0.3, chroma_offset, chroma_offset)) >= ramp).all()
        luma = apply_to_ramp((0.9, -8, -8), (0.1, chroma_offset, chroma_offset))
        assert (luma <= np.maximum(ramp, 235)).all()
        assert luma[ramp == 60] > 120


@pytest.mark.parametrize("format_name", ["yuv420p10", "rgb16", "gray"])
def test_strength_zero_is_bit_exact_and_still_writes_the_matte(run_kernel, format_name):
    planes, sample_format = create_planes(format_name, np.random.default_rng(0).random((9, 11, 3)))
    originals, matte_output = [plane.copy() for plane in planes], np.zeros((9, 11), np.uint8)
    residual = create_constant_residual((0.8, -3, 0.5), (0.1, 0.1, -0.1))
    run_kernel(vidshadow_kernels.apply_residual, planes, sample_format, *residual, 0, None, matte_output)
    assert all(map(np.array_equal, planes, originals))
    assert (matte_output == 255).all()


@pytest.mark.parametrize(
    ("format_name", "shape"),
    [("yuv420p", (62, 90)), ("yuv420p10", (100, 130)), ("yuv420p", (6, 10)), ("rgb", (49, 97)), ("gray", (33, 65))],
)
def test_downscale_takes_area_means_or_interpolates(run_kernel, format_name, shape):
    planes, sample_format = create_planes(format_name, np.random.default_rng(0).random((*shape, 3)))
    actual = run_kernel(vidshadow_kernels.downscale_to_rgb, planes, sample_format, (16, 32))
    method = cv2.INTER_AREA if shape[0] > 16 else cv2.INTER_LINEAR
    resized = [cv2.resize(plane.astype(np.float32), (32, 16), interpolation=method) for plane in planes]
    expected = np.dstack([*resized, np.ones((16, 32))]) @ sample_format.rgb_matrix[:, [*range(len(planes)), 3]].T
    assert np.abs(actual.transpose(1, 2, 0) - expected.clip(0, 1)).max() < 1 / 255


def test_arguments_that_would_corrupt_memory_are_refused():
    planes, sample_format = create_planes("gray", np.full((4, 6, 3), 0.3))
    residual = create_constant_residual((0.5, 0, 0))
    with pytest.raises(ValueError, match=r"editable_mask has shape \(6, 4\), expected \(4, 6\)"):
        vidshadow_kernels.apply_residual(planes, sample_format, *residual, 1, np.zeros((6, 4), np.uint8))
    with pytest.raises(ValueError, match="contiguous rows"):
        vidshadow_kernels.apply_residual([planes[0][:, ::2]], sample_format, *residual)
    planes[0].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        vidshadow_kernels.apply_residual(planes, sample_format, *residual)


def add_one(value):
    return value + 1


def test_kernels_run_when_no_cache_directory_is_writable(monkeypatch):
    def refuse_write(**_):
        raise PermissionError("read-only file system")

    monkeypatch.setattr("tempfile.TemporaryFile", refuse_write)
    with pytest.raises(RuntimeError, match="no locator"):
        numba_support.numba.njit(cache=True)(add_one)
    assert numba_support.compile_kernel(add_one)(1) == 2


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_corrupt_numba_cache_is_rebuilt(monkeypatch, tmp_path, suffix):
    monkeypatch.setattr(numba_support.numba.config, "CACHE_DIR", str(tmp_path))
    numba_support.compile_kernel(add_one)(1)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    assert numba_support.compile_kernel(add_one)(1) == 2
    kernel = numba_support.compile_kernel(add_one)
    assert (kernel(1), sum(kernel.stats.cache_hits.values())) == (2, 1)


COMPILE_SCRIPT = """
import sys, torch, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type
from vidshadow.image import ColorSpec
from vidshadow_kernels import SampleFormat, apply_residual, downscale_to_rgb

def compile_launch(kernel, *arguments, grid, warmup, **keywords):
    values = dict(zip(kernel.arg_names, arguments)) | keywords
    # As in a real launch, None and the integer 1 become constants.
    signature = {name: "constexpr" if name.isupper() else mangle_type(values[name], True) for name in kernel.arg_names}
    constants = {name: values[name] for name, type_name in signature.items() if type_name == "constexpr"}
    compiled = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32))
    print(f"sm_{capability}" in compiled.asm["ptx"] and len(compiled.asm["cubin"]) > 1000)

JITFunction.run = compile_launch
mask, maps = torch.zeros(64, 96, dtype=torch.uint8), torch.zeros(3, 4, 6)
p010 = [mask.to(torch.uint16), *torch.zeros(32, 48, 2, dtype=torch.uint16).unbind(2)]
for capability, planes, color, shifts, masks in (
    (90, p010, ColorSpec(10, (0.2126, 0.0722), False), (1, 1), (mask, mask)),
    (80, [mask] * 3, ColorSpec(), (0, 0), ()),
    (86, [mask[:1, :1]], ColorSpec(), (0, 0), ()),
):
    sample_format = SampleFormat(color.get_rgb_matrix(len(planes)), color.max_code_value, shifts)
    downscale_to_rgb(planes, sample_format, (16, 24))
    apply_residual(planes, sample_format, maps[:2], maps, maps, 0.5, *masks)
"""


def test_triton_kernels_compile_to_gpu_machine_code(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", COMPILE_SCRIPT], env=environment).split() == [b"True"] * 6
