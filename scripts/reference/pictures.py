"""Write small pictures in each format that lorakiln reads, with that format's own library.

Each shows the same four quarters once it is read rightly. The start of its name says which four.

pip install pillow pillow-heif tifffile imagecodecs numpy; apt install libavif-bin libjxl-tools
python scripts/reference/pictures.py
"""

import io
import itertools
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import imagecodecs
import numpy
import pillow_heif
import tifffile
from PIL import Image, ImageCms

OUT = Path(__file__).resolve().parents[2] / "tests/fixtures/pictures"
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
# Its red and green primaries have changed places.
SWAPPED = SRGB.tobytes().replace(b"rXYZ", b"tXYZ").replace(b"gXYZ", b"rXYZ").replace(b"tXYZ", b"gXYZ")
HDR_SPACE = "color_space=RGB_D65_202_Rel_PeQ"
STORED_AS = {2: Image.Transpose.FLIP_LEFT_RIGHT, 6: Image.Transpose.ROTATE_90, 7: Image.Transpose.TRANSVERSE}


def quarters(values: list[Any]) -> Any:
    return numpy.array(values, "u1").reshape(2, 2, -1).repeat(13, 0).repeat(21, 1).squeeze()


COLOUR = quarters([(210, 60, 50), (60, 180, 70), (50, 80, 200), (230, 210, 60)])
GREY = quarters([0, 85, 170, 255])
OPACITY = quarters([0, 128, 255, 255])
ALPHA = numpy.dstack([COLOUR, OPACITY])
BITS = quarters([0, 255, 255, 0])
INKS = quarters([(0, 0, 0, 0), (255, 0, 0, 0), (40, 200, 120, 30), (0, 0, 0, 255)])


def pillow(name: str, pixels: Any, mode: str | None = None, **options: Any) -> None:
    picture = Image.fromarray(pixels)
    (picture.convert(mode, dither=Image.Dither.NONE) if mode else picture).save(OUT / name, **options)


def tiff(name: str, pixels: Any, photometric: str, compression: str = "zlib", **options: Any) -> None:
    tifffile.imwrite(OUT / name, pixels, photometric=photometric, compression=compression, metadata=None, **options)


def encode(name: str, pixels: Any, *command: str) -> None:
    with tempfile.NamedTemporaryFile(suffix=".png") as source:
        Path(source.name).write_bytes(pixels if isinstance(pixels, bytes) else imagecodecs.png_encode(pixels))
        subprocess.run([*command, source.name, OUT / name], check=True, capture_output=True)


def avifenc(name: str, pixels: Any, flags: str) -> None:
    encode(name, numpy.ascontiguousarray(pixels), "avifenc", "--min", "1", "--max", "2", *flags.split())


def deep(pixels: Any) -> Any:
    return pixels.astype("u2") * 257


def light(pixels: Any) -> Any:
    return numpy.where(pixels <= 10, pixels / 255 / 12.92, ((pixels / 255 + 0.055) / 1.055) ** 2.4)


def every_format() -> None:
    options: dict[str, Any]
    for extension in ("avif", "heic", "tif"):
        options = {"compression": "tiff_lzw"} if extension == "tif" else {"quality": 95}
        pillow(f"alpha.{extension}", ALPHA, **options)
        pillow(f"grey.{extension}", GREY, **options)
        pillow(f"colour-profile.{extension}", COLOUR[..., [1, 0, 2]], icc_profile=SWAPPED, **options)
        for orientation, turn in STORED_AS.items():
            exif = Image.Exif()
            exif[0x0112] = orientation
            stored = numpy.array(Image.fromarray(ALPHA).transpose(turn))
            pillow(f"alpha-orientation-{orientation}.{extension}", stored, exif=exif.tobytes(), **options)
    for extension in ("gif", "avif"):
        pillow(f"colour-animated.{extension}", COLOUR, save_all=True, append_images=[Image.fromarray(255 - COLOUR)])


def heif() -> None:
    avifenc("alpha-10-bit-420-limited.avif", ALPHA, "-d 10 -y 420 -r limited --cicp 1/13/1")
    avifenc("colour-12-bit-422.avif", COLOUR, "-d 12 -y 422 --cicp 1/13/9")
    avifenc("colour-identity.avif", COLOUR, "-y 444 --cicp 1/13/0")
    avifenc("colour-ycgco.avif", COLOUR, "-y 444 --cicp 1/13/8")
    avifenc("alpha-premultiplied.avif", ALPHA, "--premultiply")
    avifenc("colour-cropped.avif", numpy.pad(COLOUR, [(30, 0), (4, 40), (0, 0)]), "--crop 4,30,42,26")
    large = ALPHA.repeat(6, 0).repeat(6, 1)
    avifenc("alpha-grid.avif", large, "--grid 3x2")
    pillow("colour-grid.heic", large[..., :3], tile_size=128)

    to_p3 = numpy.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
    p3 = (255 * (1.055 * (light(COLOUR) @ to_p3.T) ** (1 / 2.4) - 0.055)).round().astype("u1")
    avifenc("colour-p3.avif", p3, "--cicp 12/13/6")
    pillow("colour-p3.heic", p3, quality=95, color_primaries=12, transfer_characteristics=13)
    power = (light(numpy.dstack([GREY] * 3)) * 203 / 10000) ** 0.1593017578125
    pq = (65535 * ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375).astype("u2")
    avifenc("hdr.avif", pq, "-d 10 --cicp 9/16/9")
    coding = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9}
    pillow_heif.from_bytes("RGB;16", (42, 26), pq.tobytes()).save(OUT / "hdr.heic", quality=95, **coding)
    encode("hdr.jxl", b"P6 42 26 65535\n" + pq.astype(">u2").tobytes(), "cjxl", "-d", "0", "-x", HDR_SPACE)


def jpeg_xl() -> None:
    encode("alpha-16-bit.jxl", deep(ALPHA), "cjxl", "-d", "0")
    encode("colour-lossy.jxl", COLOUR, "cjxl", "-d", "0.3", "--container=1")
    encode("colour-large.jxl", COLOUR.repeat(24, 0).repeat(24, 1), "cjxl", "-d", "0.3")
    encode("grey.jxl", GREY, "cjxl", "-d", "0.3")
    Image.fromarray(COLOUR[..., [1, 0, 2]]).save(source := io.BytesIO(), "PNG", icc_profile=SWAPPED)
    encode("colour-profile.jxl", source.getvalue(), "cjxl", "-d", "0")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(COLOUR).transpose(STORED_AS[6]).save(source := io.BytesIO(), "JPEG", exif=exif, quality=98)
    encode("colour-turned-jpeg.jxl", source.getvalue(), "cjxl")


def subsampled_tiff() -> bytes:
    """No library here writes one: each square of four pixels has its four lumas, and one Cb and Cr."""
    ycbcr = numpy.array(Image.fromarray(COLOUR).convert("YCbCr"))
    planes = [ycbcr[y::2, x::2, 0] for y in (0, 1) for x in (0, 1)] + [ycbcr[::2, ::2, 1:]]
    strip = imagecodecs.zlib_encode(numpy.dstack(planes).tobytes())
    tags = {256: 42, 257: 26, 258: 8, 259: 8, 262: 6, 273: 110, 277: 3, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + strip


def tiffs() -> None:
    for compression in ("tiff_ccitt", "group3", "group4"):
        pillow(f"bits-{compression}.tif", BITS, "1", compression=compression)
    pillow("bits-group3-2d-reversed.tif", BITS, "1", compression="group3", tiffinfo={292: 5, 266: 2, 262: 0})
    Image.fromarray(COLOUR).quantize(4).save(OUT / "colour-palette.tif", compression="packbits")
    pillow("colour-ycbcr.tif", COLOUR, "YCbCr", compression="zstd")
    pillow("colour-lab.tif", COLOUR, "LAB", compression="tiff_lzw")
    pillow("colour-cmyk.tif", COLOUR, "CMYK", compression="tiff_lzw")
    pillow("grey-integers.tif", GREY, "I", compression="tiff_lzw")
    pillow("grey-floats-to-255.tif", GREY, "F", compression="tiff_lzw")
    pillow("veil.tif", numpy.dstack([GREY, OPACITY]), compression="tiff_lzw")
    pillow("colour-jpeg.tif", COLOUR, compression="jpeg", quality=98)
    (OUT / "colour-subsampled.tif").write_bytes(subsampled_tiff())
    tiff("colour-jpeg-ycbcr.tif", COLOUR, "rgb", "jpeg", compressionargs={"level": 98})
    tiff("alpha-webp.tif", ALPHA, "rgb", "webp", extrasamples=[2])
    tiff("grey-floats.tif", (GREY / 255).astype("f4"), "minisblack", predictor=True)
    tiff("grey-inverted.tif", deep(255 - GREY), "miniswhite", byteorder=">")
    for bits in (2, 4, 12):
        levels = (GREY.astype("u4") * (2**bits - 1) // 255).astype("u2" if bits > 8 else "u1")
        tiff(f"grey-{bits}-bit.tif", levels, "minisblack", "none", bitspersample=bits)
    tiff("colour-halves.tif", (COLOUR / 255).astype("f2"), "rgb", predictor=True, tile=(16, 32))
    planes = numpy.moveaxis(deep(ALPHA), 2, 0)
    layout: dict[str, Any] = dict(planarconfig="separate", tile=(16, 16), bigtiff=True, byteorder=">", predictor=True)
    tiff("alpha-big-planar-tiled.tif", planes, "rgb", extrasamples=[2], **layout)
    multiplied = numpy.dstack([(COLOUR * (OPACITY[..., None] / 255)).round().astype("u1"), OPACITY])
    tiff("alpha-associated.tif", multiplied, "rgb", extrasamples=[1], rowsperstrip=7)


def press_profile() -> bytes:
    """A made-up press, whose inks are impure and whose black is grey."""
    passed = numpy.array([[0.1, 0.45, 0.8], [0.8, 0.12, 0.3], [0.95, 0.85, 0.1], [0.06, 0.06, 0.06]])
    grid = numpy.array(list(itertools.product(numpy.linspace(0, 1, 5), repeat=4)))
    prints = (1 - grid[..., None] * (1 - passed)).prod(1)
    to_xyz = numpy.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
    x, y, z = numpy.cbrt((0.02 + 0.98 * prints) @ to_xyz.T / to_xyz.sum(1)).T
    lab = numpy.stack([(116 * y - 16) * 652.8, (500 * (x - y) + 128) * 256, (200 * (y - z) + 128) * 256], 1)
    matrix = (numpy.eye(3) * 65536).astype(">i4").tobytes()
    table = b"mft2" + bytes([0, 0, 0, 0, 4, 3, 5, 0]) + matrix + struct.pack(">HH", 2, 2)
    table += b"\0\0\xff\xff" * 4 + lab.round().astype(">u2").tobytes() + b"\0\0\xff\xff" * 3
    header = struct.pack(">I", 144 + len(table)) + bytes(4) + b"\2\x10\0\0prtrCMYKLab " + SRGB.tobytes()[24:128]
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def inks() -> None:
    profile = press_profile()
    picture = Image.frombytes("CMYK", (42, 26), INKS.tobytes())
    picture.save(OUT / "inks.jpg", icc_profile=profile, quality=98)
    tiff("inks.tif", deep(INKS), "separated", iccprofile=profile)
    ycck = imagecodecs.jpeg8_encode(255 - INKS, level=98, colorspace="cmyk", outcolorspace="ycck")
    segment = b"\xff\xe2" + struct.pack(">H", len(profile) + 16) + b"ICC_PROFILE\0\1\1" + profile
    (OUT / "inks-ycck.jpg").write_bytes(ycck[:2] + segment + ycck[2:])
    press = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    printed = ImageCms.profileToProfile(picture, press, SRGB, outputMode="RGB")
    print("LittleCMS gives the inks", numpy.array(printed)[6::13, 10::21].reshape(4, 3).tolist())


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    pillow_heif.register_heif_opener()
    for write in (every_format, heif, jpeg_xl, tiffs, inks):
        write()
