"""Looking at many files of a dataset before a run, on every rank and thread at once."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from mmengine.dataset import BaseDataset
from mmengine.dist import all_gather_object, get_dist_info
from mmengine.logging import print_log

from lisa_models.errors import InputError
from lisa_models.runtime.progress import Reporter

Finding = TypeVar("Finding")

_THREADS = 8  # each holds a whole picture


def warn(message: str) -> None:
    print_log(message, "current", logging.WARNING)


def survey(
    dataset: BaseDataset, indices: Sequence[int], look: Callable[[dict], Finding], what: str
) -> list[Finding]:
    """`look` at each of these records. Each rank takes a share, and all ranks return or raise together."""
    rank, ranks = get_dist_info()
    print_log(f"Checking {len(indices)} {what}", "current")
    records = [dataset.get_data_info(index) for index in indices[rank::ranks]]
    findings, fault = [], None
    pool = ThreadPoolExecutor(_THREADS)
    try:
        with Reporter(quiet=rank > 0) as reporter:
            findings = list(reporter.track(pool.map(look, records), f"Checking the {what}", len(records)))
    except InputError as error:
        fault = str(error)
    finally:
        pool.shutdown(cancel_futures=True)
    shares = all_gather_object((findings, fault))
    for _, fault in shares:
        if fault:
            raise InputError(fault)
    return [finding for share, _ in shares for finding in share]
