"""Compares pixels with those of transformers' processor, for many kinds of image file."""

import base64
import io
import random
import struct
import zlib
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest
from seeing import data_url, picture, processor, saved, spec

from pagemill.engine.ipc.messages import Image, Request
from pagemill.engine.ipc.pixels import SentImages
from pagemill.server.attachments.files import FileReader
from pagemill.server.attachments.images import ImageReader
from pagemill.server.attachments.limits import Unusable
from pagemill.server.attachments.pages import Page
from pagemill.server.attachments.raster import UPRIGHT
from pagemill.server.attachments.worker_client import WorkerClient

PHOTO = picture(96, 64)


@pytest.fixture(scope="module")
def reader():
    with closing(WorkerClient()) as worker:
        yield ImageReader(spec(), 10), worker


def pages_of(reader, source, salt=""):
    images, worker = reader
    file = FileReader().read(source, False, salt, 0, worker)
    return images.decode(file, [images.measure(page) for page in file.pages], worker)


def read(reader, source, salt=""):
    [image] = pages_of(reader, source if isinstance(source, str) else data_url(source), salt)
    return image


def array(image):
    return np.frombuffer(image.pixels, np.uint8).reshape(32 * image.rows, -1, 3).astype(int)


def assert_as_transformers(image, original):
    made = processor()(images=[original], do_normalize=False, do_rescale=False, return_tensors="np")
    assert made.image_grid_thw.tolist() == [[1, 2 * image.rows, 2 * image.columns]]
    patches = made.pixel_values.reshape(image.rows, image.columns, 2, 2, 3, 2, 16, 16)[:, :, :, :, :, 0]
    assert np.array_equal(patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(array(image).shape), array(image))


@pytest.mark.parametrize("size", [(333, 517), (40, 30), (80, 112), (1200, 900), (1, 1), (1400, 7)])
def test_an_image_is_resized_as_transformers_does_it(reader, size):
    assert_as_transformers(read(reader, picture(*size)), picture(*size))


@pytest.mark.parametrize("least, most", [(2**16, 2**24), (2**16, 2**16), (4, 2**12)])
def test_any_size_gets_transformers_grid_and_fits_the_engine(least, most):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    vision, rng = spec(min_pixels=least, max_pixels=most), random.Random(0)
    for _ in range(3000):
        short = int(2 ** rng.uniform(0, 13))
        size = short, int(short * rng.choice((1, 200, rng.uniform(1, 200), rng.uniform(1, 3))))
        rows, columns = vision.grid(*size)
        assert (32 * rows, 32 * columns) == smart_resize(
            *size, 32, least, most
        ) and rows * columns <= vision.most_tokens


@pytest.mark.parametrize(
    "format, mode",
    [("PNG", mode) for mode in ("1", "L", "LA", "P", "RGBA")]
    + [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("WEBP", "RGB"), ("WEBP", "RGBA"), ("GIF", "P")]
    + [("BMP", "RGB"), ("BMP", "P"), ("AVIF", "RGB"), ("AVIF", "RGBA"), ("HEIF", "RGB"), ("HEIF", "RGBA")]
    + [("TIFF", mode) for mode in ("1", "RGB", "RGBA", "CMYK")],
)
def test_every_format_and_colour_mode(reader, format, mode):
    image = PHOTO.convert(mode)
    if "A" in mode:
        image.putalpha(picture(96, 64, 1).convert("L"))
    content = saved(image, format, **({"transparency": 3} if mode == "P" else {}))
    assert_as_transformers(read(reader, content), PIL.Image.open(io.BytesIO(content)))


def test_16_bit_grey_keeps_its_shades(reader):
    grey = np.array(PHOTO.convert("L"))
    assert np.array_equal(array(read(reader, PIL.Image.fromarray(grey.astype(np.uint16) * 257)))[..., 0], grey)


def test_a_transparent_level_of_16_bit_grey_is_white_and_its_neighbour_is_not(reader):
    levels = np.tile(np.array([514, 515], np.uint16), (64, 48))
    image = read(reader, saved(PIL.Image.fromarray(levels), transparency=514))
    assert array(image)[0, :2, 0].tolist() == [255, 2]


@pytest.mark.parametrize("dtype, step", [(">u2", 257), ("<i4", 1000), ("<f4", 1 / 255)])
def test_a_deep_tiff_keeps_its_shades(reader, dtype, step):
    grey = np.arange(64 * 96).reshape(64, 96) % 256
    assert np.array_equal(
        array(read(reader, saved(PIL.Image.fromarray((grey * step).astype(dtype)), "TIFF")))[..., 0], grey
    )


def test_every_page_of_a_tiff_is_shown_but_no_thumbnail(reader):
    pages = [PHOTO, picture(64, 128, 1), picture(64, 64, 2)]
    thumbnail = picture(32, 32)
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    content = saved(pages[0], "TIFF", save_all=True, append_images=[thumbnail, *pages[1:]])
    opened = PIL.Image.open(io.BytesIO(content))
    for source in (data_url(content), opened):
        assert [image.pixels for image in pages_of(reader, source)] == [page.tobytes() for page in pages]
    assert opened.tell() == 0


def test_a_faxs_tall_pixels_are_made_square(reader):
    image = read(reader, saved(picture(256, 128).convert("1"), "TIFF", dpi=(200, 100), compression="group4"))
    assert (image.rows, image.columns) == (8, 8)


@pytest.mark.parametrize("format", ["TIFF", "AVIF", "HEIF"])
def test_a_sideways_photo_is_turned_once(reader, format):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    image = read(reader, saved(PHOTO, format, exif=exif.tobytes()))
    assert np.abs(array(image) - np.array(PHOTO.rotate(-90, expand=True))).mean() < 15


@pytest.mark.parametrize(
    "device, context, flags, asked, tokens",
    [
        ("cpu", 32768, {}, {}, 27 * 36),
        ("cuda", 32768, {}, {}, 94 * 126),
        ("cuda", 8192, {}, {}, 55 * 73),
        ("cpu", 8192, {"max_pixels": 2**24}, {}, 94 * 126),
        ("cpu", 8192, {}, {"max_pixels": 2**24}, 94 * 126),
        ("cpu", 8192, {}, {"min_pixels": 2**21}, 39 * 52),
    ],
)
def test_a_photo_fits_unless_max_pixels_says_otherwise(device, context, flags, asked, tokens):
    images = ImageReader(spec(max_pixels=2**24), 10, max_pixels_given=bool(flags))
    images.limit_to(SimpleNamespace(device=device, max_model_len=context, max_pixels=2**24))
    assert images.measure(Page(0, 4032, 3024), **asked).tokens == tokens


def test_an_animation_gives_its_first_frame(reader):
    content = saved(PHOTO, "WEBP", save_all=True, append_images=[picture(96, 64, 1)], lossless=True)
    assert read(reader, content).key == read(reader, PHOTO).key


@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_it_as_pillow_would(reader, orientation):
    from PIL.ImageOps import exif_transpose

    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    content = saved(PHOTO, "JPEG", exif=exif)
    assert_as_transformers(read(reader, content), exif_transpose(PIL.Image.open(io.BytesIO(content))))
    assert (orientation in UPRIGHT) == (2 <= orientation <= 8)


def test_broken_exif_is_ignored(reader):
    assert read(reader, saved(PHOTO, exif=b"Exif\0\0nonsense")).pixels == PHOTO.tobytes()


def test_base64_as_clients_write_it(reader):
    content = saved(PHOTO)
    forms = base64.encodebytes(content).decode(), base64.urlsafe_b64encode(content).decode().rstrip("=")
    urls = [f"DATA:image/jpeg;BASE64,{form}" for form in (*forms, quote(forms[0], safe=""))] + [
        f"data:,{quote(content)}"
    ]
    urls += [f" data:image/png; base64 ,{forms[0]}#part \n", f"data:image/png;charset=utf-8;base64,{forms[1]}"]
    assert {read(reader, url).pixels for url in urls} == {PHOTO.tobytes()}


def test_the_key_follows_pixels_shape_and_salt_and_a_file_is_decoded_once(reader):
    keys = [read(reader, PIL.Image.new("RGB", size), salt).key for size in ((64, 128), (128, 64)) for salt in "ab"]
    assert len(set(keys)) == 4 and read(reader, saved(PHOTO, compress_level=1)).key == read(reader, PHOTO).key
    assert read(reader, PHOTO) is read(reader, PHOTO)


def claiming(width, height):
    """A small PNG whose header states this size."""
    content, header = saved(PHOTO), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    "source, cause",
    [
        (claiming(9000, 9000), "more than 67,108,864 pixels"),
        (claiming(10**5, 10**5), "more than 67,108,864 pixels"),
        (claiming(402, 2), "200 times"),
        (saved(PHOTO, "ICO"), "not a PNG"),
        (b"", "not a PNG"),
        ("data:image/png;base64,A", "base64"),
        ("data:;base64,QQ==Qg==", "base64"),
        ("data:image/png", "no comma"),
        ("iVBORw0KGgo", "Send a data URL"),
        ("", "no URL"),
    ],
    ids=range(10),
)
def test_a_header_is_enough_to_refuse(reader, monkeypatch, source, cause):
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", lambda self: pytest.fail("it was decoded"))
    with pytest.raises(Unusable, match=cause):
        read(reader, source)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_a_file_that_is_cut_short_is_refused(reader, format):
    content = saved(PHOTO, format)
    with pytest.raises(Unusable, match="damaged"):
        read(reader, content[: len(content) // 2])


def test_both_ends_of_the_wire_hold_the_same_images_within_their_bound():
    rng, ends, thin = random.Random(0), [SentImages(6000), SentImages(6000)], 0
    for _ in range(300):
        images = [Image(0, 1, 1, bytes([n]), bytes([n]) * 1000) for n in rng.choices(range(8), k=rng.randrange(7))]
        request = Request(0, [], 1, images=images)
        sent = ends[0].without_sent_pixels(request)
        thin += sum(not image.pixels for image in sent.images)
        assert ends[1].with_pixels(sent) == request
        for end in ends:
            end.note([request])
        assert ends[1].nbytes <= 6000
    assert thin > 200
