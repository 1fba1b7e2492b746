"""Any supported file to HWC RGB pixels, through Pillow or NumPy. The content decides, never the name."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image

from nbloader.decode.orientation import EXIF_ORIENTATIONS, UPRIGHT, Orientation

MOST_PIXELS = 250_000_000
NPY_MAGIC = b"\x93NUMPY"

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM", "HEIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis", b"ftypmif1", b"ftypmsf1")
_CHANNEL_COUNTS = (1, 3, 4)


def require_modest(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise ValueError(
            f"its header claims {width}×{height} pixels, and the limit is {MOST_PIXELS // 10**6} megapixels"
        )


def open_image(data: bytes) -> Image.Image:
    """Reads the header. `Image.open` would refuse large phone photos, by a limit that is global."""
    if data[4:12] in _HEIC_BRANDS and b"avif" not in data[:64]:
        _require_heic_plugin()
    Image.init()
    for factory, accepts in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN):
        if accepts and accepts(data[:16]) is True:
            with suppress(SyntaxError):  # Pillow's word for "not my format after all"
                image = factory(io.BytesIO(data), "")
                require_modest(*image.size)
                return image
    if not data:
        raise ValueError("the file is empty")
    if data.lstrip()[:1] == b"<":
        raise ValueError("it is an HTML or XML page, as a failed download leaves")
    raise ValueError("its content is not in an image format, or its header is damaged")


def _require_heic_plugin() -> None:
    Image.init()
    if "HEIF" not in Image.OPEN:
        try:
            import pillow_heif
        except ImportError:
            raise ValueError("HEIC needs a plug-in, which `pip install pillow-heif` brings") from None
        pillow_heif.register_heif_opener()


def orientation_of(image: Image.Image) -> Orientation:
    if image.format != "TIFF":  # which Pillow turns as it loads
        with suppress(Exception):  # damaged metadata is no reason to lose the pixels
            return EXIF_ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1), UPRIGHT)
    return UPRIGHT


def rgb_pixels(image: Image.Image) -> np.ndarray:
    image.load()
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion clips to white
        levels = np.asarray(image).astype(np.int32).clip(0, 65535)
        image = Image.fromarray(((levels + 128) // 257).astype(np.uint8))
    image.info.pop("transparency", None)  # alpha is dropped, and Pillow would warn of that for each file
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def npy_pixels(data: bytes) -> np.ndarray:
    """`uint8` or `float32`."""
    array = np.load(io.BytesIO(data), allow_pickle=False)
    if array.dtype != np.uint8 and array.dtype.kind != "f":
        raise ValueError(f"it holds {array.dtype}, and an image must be uint8, float16 or float32")
    shape = array.shape
    if array.ndim == 2:
        array = array[:, :, None]
    elif array.ndim == 3 and shape[2] not in _CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in _CHANNEL_COUNTS or not array.size:
        raise ValueError(
            f"its shape is {shape}, and an image must be HW, or HWC or CHW with 1, 3 or 4 channels"
        )
    require_modest(array.shape[1], array.shape[0])
    array = array.repeat(3, 2) if array.shape[2] == 1 else array[:, :, :3]
    return np.ascontiguousarray(array, np.uint8 if array.dtype == np.uint8 else np.float32)
