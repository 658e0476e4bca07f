import multiprocessing

import numpy as np
import pytest
from torch.utils.data import DataLoader

from lisa_models.pictures.class_folders import read_splits
from lisa_models.runtime.progress import Reporter
from lisa_models.training.loading import training_dataset


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_workers_that_are_not_forked_share_the_cache(colours, method):
    """A copy would still show the old pixels after this process has painted over them."""
    settings = {"input_size": (3, 16, 16), "mean": (0, 0, 0), "std": (1, 1, 1)}
    dataset = training_dataset(read_splits(colours, 0.2, 0, print)[0], settings, "light", flip=True)
    expected = dataset[23, 5][0]
    dataset.preload(Reporter(), check_all=True)
    context = multiprocessing.get_context(method)
    loader = DataLoader(
        dataset,
        batch_sampler=[[(23, 5)]],
        num_workers=1,
        multiprocessing_context=context,
        persistent_workers=True,
    )
    np.testing.assert_array_equal(next(iter(loader))[0][0], expected)
    dataset.cache[23][:] = 255
    assert next(iter(loader))[0].min() == 1
