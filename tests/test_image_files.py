import io
import os
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from builders import CIFAR_PREPROCESSING
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from oodlab.data.io.decoding import decode_pil_image, read_image
from oodlab.data.io.image_files import find_images, list_subdirectories
from oodlab.data.pixel_values import UnreadableImageError
from oodlab.data.preprocessing import convert_to_pil
from oodlab.errors import OodlabError

ROWS, COLUMNS = np.mgrid[:16, :24]
COLOR = np.stack([ROWS * 8, COLUMNS // 2 * 10, 250 - ROWS * 6], axis=-1).astype(np.uint8)
GRAY = (ROWS * 10 + COLUMNS * 4).astype(np.uint8)
FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM"]


def encode_image(image, format, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), format, **{"lossless": True, **options})
    return buffer.getvalue()


def compute_max_error(image, expected):
    assert np.shape(image) == expected.shape
    return np.abs(np.asarray(image, int) - expected).max()


@pytest.fixture(scope="module")
def decode_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")

    def decode_file(content, name="Café 1.JPG", **options):
        (directory / name).write_bytes(content)
        pixels = read_image(directory / name, **options).convert_to_pixels(CIFAR_PREPROCESSING)
        return convert_to_pil(pixels) if isinstance(pixels, np.ndarray) else pixels

    return decode_file


@pytest.mark.parametrize("format", FORMATS)
def test_formats_decode_to_same_pixels(decode_file, format):
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "AVIF": {"quality": 100, "subsampling": "4:4:4"}}
    assert compute_max_error(decode_file(encode_image(COLOR, format, **options.get(format, {}))), COLOR) <= 4 * (
        format in options
    )


def test_progressive_and_mpo_jpegs_decode_like_baseline(decode_file):
    expected = np.asarray(decode_file(encode_image(COLOR, "JPEG")))
    assert compute_max_error(decode_file(encode_image(COLOR, "JPEG", progressive=True)), expected) == 0
    assert (
        compute_max_error(
            decode_file(encode_image(COLOR, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])), expected
        )
        == 0
    )


def test_heic_is_decoded_or_reports_missing_package(decode_file, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UnreadableImageError, match="HEIC needs"):
        patch.setitem(sys.modules, "pillow_heif", None)
        decode_file(b"\0\0\0\x18ftypheic\0\0\0\0")
    heif = pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(np.rot90(COLOR)))
    (exif := Image.Exif())[0x0112] = 6
    heif.save(buffer := io.BytesIO(), quality=-1, chroma=444, exif=exif.tobytes())
    assert compute_max_error(decode_file(buffer.getvalue()), COLOR) <= 4
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_file(buffer.getvalue()[:-50])


@pytest.mark.parametrize(
    ("format", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "i4", 65535), ("PPM", "i4", 65535), ("TIFF", "f4", 1)],
)
def test_high_bit_depth_is_scaled(decode_file, format, dtype, white):
    assert compute_max_error(decode_file(encode_image((GRAY * (white / 255)).astype(dtype), format)), GRAY) == 0


@pytest.mark.parametrize("value", [np.float32(1.5), np.float32(-0.1), np.float32("nan"), np.int32(70000)])
def test_values_out_of_range_are_refused(decode_file, value):
    with pytest.raises(UnreadableImageError, match=r"must lie in \[0, 1\]|contains NaN|neither 8-bit nor"):
        decode_file(encode_image(np.full((2, 2), value), "TIFF"))


@pytest.mark.parametrize(
    ("mode", "color", "options", "expected"),
    [
        ("1", 1, {}, 255),
        ("L", 9, {"transparency": 9}, 255),
        ("I;16", 30000, {"transparency": 30000}, 255),
        ("LA", (0, 51), {}, 204),
        ("RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), {}, (255, 204, 204)),
        ("P", (255, 0, 0), {"transparency": 0}, (255, 255, 255)),
        ("P", (255, 0, 0), {"transparency": b"\x33"}, (255, 204, 204)),
    ],
)
def test_transparency_is_composited_on_white(decode_file, mode, color, options, expected):
    assert decode_file(encode_image(Image.new(mode, (2, 2), color), "PNG", **options)).getpixel((0, 0)) == expected


def test_cmyk_profile_is_applied(decode_file):
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    black_only_table = (
        b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + bytes([255, 128, 128, 0, 128, 128] * 8) + ramp * 3
    )
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(black_only_table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(black_only_table)) + black_only_table
    cmyk_image = Image.fromarray(COLOR).convert("CMYK")
    assert (
        compute_max_error(decode_file(encode_image(cmyk_image, "TIFF", icc_profile=profile)), np.full_like(COLOR, 255))
        <= 2
    )
    assert compute_max_error(decode_file(encode_image(cmyk_image, "TIFF", icc_profile=b"damaged")), COLOR) == 0
    assert compute_max_error(decode_file(encode_image(cmyk_image, "JPEG", quality=100)), COLOR) <= 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "TIFF tiff_lzw"])
def test_exif_orientation_is_applied(decode_file, format):
    format, _, compression = format.partition(" ")
    options = {"compression": compression} if compression else {"quality": 100} if format in ("JPEG", "AVIF") else {}
    stored = [GRAY, GRAY[:, ::-1], GRAY[::-1, ::-1], GRAY[::-1], GRAY.T, GRAY.T[::-1], GRAY.T[::-1, ::-1], GRAY[::-1].T]
    for orientation, pixels in enumerate(stored, start=1):
        (exif := Image.Exif())[0x0112] = orientation
        image = decode_file(encode_image(pixels, format, exif=exif, **options))
        assert compute_max_error(image.convert("L"), GRAY) <= 2
        assert decode_pil_image(image).values.tobytes() == image.tobytes()


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.sampled_from(["JPEG", "PNG", "WEBP"]), st.sampled_from([b"", b"II*\0\x08\0\0\0"]), st.binary(max_size=40))
def test_damaged_exif_is_ignored(decode_file, format, start, rest):
    expected = np.asarray(decode_file(encode_image(COLOR, format)))
    assert compute_max_error(decode_file(encode_image(COLOR, format, exif=b"Exif\0\0" + start + rest)), expected) == 0


def test_input_image_is_not_modified():
    image = Image.new("P", (2, 2), (255, 0, 0))
    image.info["transparency"] = 0
    decode_pil_image(image)
    assert (image.mode, image.info, image.getpalette("RGBA")) == ("P", {"transparency": 0}, [255, 0, 0, 255])


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(st.sampled_from(FORMATS), st.floats(0, 1))
def test_truncated_file_is_never_partially_decoded(decode_file, format, fraction):
    content = encode_image(COLOR, format)
    try:
        image = decode_file(content[: int(fraction * len(content))])
    except UnreadableImageError:
        assert fraction < 1
    else:
        assert image.tobytes() == decode_file(content).tobytes()


def build_png_header(width, height):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + chunk + struct.pack(">I", zlib.crc32(chunk)) + b"\0\0\0\x09IDAT"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.jpg", b"", "empty file"),
        ("a.jpg", b"<html>404</html>", "not an image"),
        ("a.eps", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "EPS is not supported"),
        ("a.NEF", encode_image(GRAY, "TIFF"), "camera RAW"),
        ("a.png", build_png_header(20_000, 12_500), "truncated"),
        ("a.png", build_png_header(20_000, 15_000), "over the limit of 250 megapixels"),
        ("a.png", build_png_header(50_000, 50_000), "over the limit of 250 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_reason_names_cause(decode_file, name, content, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode_file(content, name)


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux resource limits")
def test_oversized_image_is_refused_under_resource_limits(tmp_path):
    side = 16_000  # 256 megapixels, just past the limit
    jpeg, gif, bmp = (bytearray(encode_image(GRAY, format)) for format in ("JPEG", "GIF", "BMP"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    struct.pack_into("<HH", gif, 6, side, side)
    struct.pack_into("<ii", bmp, 18, side, side)
    complete_png = encode_image(Image.new("1", (side, side)), "PNG", compress_level=1)
    contents = [jpeg, gif, bmp, complete_png, build_png_header(2**30, 2**30), b"P5 %d %d 255\n" % (side, side)]
    for index, content in enumerate(contents):
        (tmp_path / f"{index}.png").write_bytes(content)
    code = """
import pathlib, resource, sys, time
from oodlab.data.io.decoding import UnreadableImageError, read_image
from oodlab.data.io.image_files import find_images
mapped = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**27,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 5,) * 2)
for path in find_images(pathlib.Path(sys.argv[1])):
    try:
        read_image(path, min_side=224)
    except UnreadableImageError as reason:
        print(reason)
"""
    reasons = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).splitlines()
    assert len(reasons) == len(contents) and all("over the limit of 250" in reason for reason in reasons)


def test_large_jpeg_is_downscaled_during_threaded_decoding(tmp_path):
    Image.fromarray(COLOR).resize((1536, 1024), Image.Resampling.BICUBIC).save(path := tmp_path / "big.jpg")
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(lambda side: read_image(path, side).values, [None, 300, 129, 128, 32]))
    assert [image.height for image in images] == [1024, 1024, 512, 256, 128]
    assert compute_max_error(images[-1].resize((48, 32)), np.asarray(images[0].resize((48, 32)))) <= 2
    Image.new("L", (1026, 1024)).save(path)
    assert read_image(path, min_side=32).values.size == (513, 512)


def test_find_images_skips_system_files_and_link_cycles(tmp_path):
    root = tmp_path / "root"
    images = ["b.JPG", "no suffix", "raw.CR2", "x.svg", "a/z.png", "c.jpg/d.webp"]
    ignored = [".DS_Store", "._b.JPG", "Thumbs.db", ".ipynb_checkpoints/a.png", "__MACOSX/a.png", "@eaDir/a.png"]
    for name in [*images, *ignored, "../outside/o.png"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encode_image(GRAY, "PNG"))
    for name in ["README.txt", "labels.csv", "LICENSE"]:
        (root / name).write_text("BMW and other cars")
    for link, target in {"y.jpg": "gone", "z.jpg": "z.jpg", "a/up": "../..", "link": "../outside"}.items():
        (root / link).symlink_to(target)
    os.mkfifo(root / "pipe")
    found = [path.relative_to(root).as_posix() for path in find_images(root)]
    assert found == [*images[:4], "y.jpg", "z.jpg", *images[4:], "link/o.png"]
    assert [path.name for path in list_subdirectories(root)] == ["a", "c.jpg", "link"]
    for name, reason in {"y.jpg": "missing", "z.jpg": "links", "pipe": "not a file"}.items():
        with pytest.raises(UnreadableImageError, match=reason):
            read_image(root / name)
    with pytest.raises(OodlabError, match=r"Cannot read the directory .*gone"):
        list(find_images(root / "gone"))
