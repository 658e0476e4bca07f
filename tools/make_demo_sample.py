"""Make the Fashion-MNIST sample that `lisa train --demo` uses.

    apt-get install dataset-fashion-mnist
    python tools/make_demo_sample.py

The source may also be `data/fashion` in a clone of https://github.com/zalandoresearch/fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

CLASS_NAMES = [
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle-boot",
]
SPLITS = {"train": ("train", 240), "val": ("t10k", 80)}  # the source's name for it, and images per class
PACKAGED = Path(__file__).parents[1] / "lisa_models/training/demo_data/fashion-mnist.npz"


def first_of_each_class(source: Path, prefix: str, count: int) -> np.ndarray:
    """Shape (class, count, 28, 28). The offsets skip the IDX headers."""
    images = gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
    classes = np.frombuffer(labels, np.uint8, offset=8)
    return np.stack([pixels[classes == label][:count] for label in range(len(CLASS_NAMES))])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", nargs="?", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--output", type=Path, default=PACKAGED)
    args = parser.parse_args()
    if not args.source.is_dir():
        parser.error(f"{args.source} is not a folder; install dataset-fashion-mnist, or name the folder")
    train, val = (first_of_each_class(args.source, *SPLITS[split]) for split in ("train", "val"))
    np.savez_compressed(args.output, class_names=np.array(CLASS_NAMES), train=train, val=val)
    print(f"{args.output}: {args.output.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
