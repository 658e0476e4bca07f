"""Repairs to upstream's evaluators, for data that they would score wrongly or fail on."""

import functools

import pycocotools.coco


def repair() -> None:
    # pycocotools reads JSON in the locale's encoding, and stops at the byte-order mark that Windows adds.
    vars(pycocotools.coco)["open"] = functools.partial(open, encoding="utf-8-sig")
