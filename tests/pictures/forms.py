"""Writers for the forms of picture that Pillow cannot write itself."""

import struct
import zlib

import numpy as np
import tifffile
from PIL import ExifTags, Image

# By EXIF orientation: what a file must store so that the picture shows upright.
STORED_FOR = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags.tobytes()


def as_rgb(pixels):
    return np.dstack([pixels] * 3) if pixels.ndim == 2 else pixels


def write_png(path, values, bits=16, **chunks):
    """`values` is (H, W) or (H, W, bands). With under 8 bits, it holds the packed bytes."""
    height, width, bands = np.atleast_3d(values).shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[bands]
    header = struct.pack(">IIBBBBB", width * max(1, 8 // bits), height, bits, kind, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2" if bits == 16 else "u1").tobytes() for row in values)
    content = b"\x89PNG\r\n\x1a\n"
    for name, data in {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}.items():
        body = name.encode() + data
        content += struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))
    path.write_bytes(content)
    return path


def write_tiff(path, values, orientation=1, planes=False, **options):
    options.setdefault("photometric", "rgb" if values.ndim == 3 and values.shape[2] > 2 else "minisblack")
    if planes and values.ndim == 3:
        values, options["planarconfig"] = np.moveaxis(values, -1, 0), "separate"
    tifffile.imwrite(path, values, extratags=[(274, "H", 1, orientation)], metadata=None, **options)
    return path


def write_bare_tiff(path, pixel_bytes, size, **tags):
    """One uncompressed strip, under any tags."""
    numbers = {name: number for number, name in ExifTags.TAGS.items()}
    tags |= {"ImageWidth": size[0], "ImageLength": size[1], "StripOffsets": 8}
    tags |= {"StripByteCounts": len(pixel_bytes)}
    entries = sorted((numbers[name], value) for name, value in tags.items())
    table = b"".join(struct.pack("<HHII", number, 3, 1, value) for number, value in entries)
    start = struct.pack("<2sHI", b"II", 42, 8 + len(pixel_bytes))
    path.write_bytes(start + pixel_bytes + struct.pack("<H", len(entries)) + table + bytes(4))
    return path


def write_netpbm(path, values, top, plain=False):
    magic = (2 if plain else 5) + (values.ndim == 3)
    header = f"P{magic}\n# a comment\n{values.shape[1]} {values.shape[0]}\n{top}\n".encode()
    text = " ".join(map(str, values.ravel())).encode()
    path.write_bytes(header + (text if plain else values.astype(">u2" if top > 255 else "u1").tobytes()))
    return path
