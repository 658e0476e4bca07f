import json
import threading

import numpy as np
import pytest
import timm
import torch
from scipy import stats

from lisa_models.errors import InputError
from tools import trials
from tools.trials import Results

KEYS = [{"variant": "lisa", "seed": seed} for seed in range(4)]


def begun(folder, tool="test", **settings):
    results = Results(folder, tool, lambda _, done: f"{len(done)} trials")
    results.begin({"size": (2, 3)} | settings)
    return results


def test_an_interval_is_that_of_a_paired_t_test():
    own, baseline = np.random.default_rng(0).normal(size=(2, 6))
    unpaired = {"only here": 100.0}
    gaps = trials.differences(dict(enumerate(own)) | unpaired, dict(reversed(list(enumerate(baseline)))))
    mean, half = trials.interval(gaps)
    assert (mean - half, mean + half) == pytest.approx(stats.ttest_rel(own, baseline).confidence_interval())
    assert trials.with_interval([1.0], "+.1f") == "+1.0"


@pytest.mark.parametrize("variant", trials.every_attention())
def test_variants_of_one_seed_share_their_start(variant):
    def start(variant, seed):
        shape = {"img_size": 16, "patch_size": 4, "depth": 2, "embed_dim": 16, "num_heads": 2}
        model = timm.create_model("lisa_deit_tiny", num_classes=3, **shape, **trials.variant_options(variant))
        trials.draw_paired_weights(model, seed)
        return model.state_dict()

    own, again, other_seed = (start(variant, seed) for seed in (0, 0, 1))
    torch.testing.assert_close(own, again, rtol=0, atol=0)
    host = start("softmax", 0)
    shared = [*host]
    if variant in ("hops-2", "hops-5", "flatten"):
        host = start("lisa", 0)
        shared.append("blocks.1.attn.dwc.weight")
    assert all(torch.equal(own[name], host[name]) for name in shared)
    for name in ("pos_embed", "patch_embed.proj.weight", "blocks.1.attn.qkv.weight", "head.weight"):
        assert not torch.equal(own[name], other_seed[name])
    assert not torch.equal(own["blocks.0.attn.qkv.weight"], own["blocks.1.attn.qkv.weight"])


def test_the_results_file_alone_carries_the_work_on(tmp_path):
    def stopped(variant, seed):
        if seed == 2:
            raise KeyboardInterrupt
        return {"by": "first"}

    with pytest.raises(KeyboardInterrupt):
        begun(tmp_path / "here").complete(KEYS, stopped)
    (tmp_path / "there").mkdir()
    saved = (tmp_path / "here/results.json").read_bytes()
    (tmp_path / "there/results.json").write_bytes(b"\xef\xbb\xbf" + saved.replace(b"\n", b"\r\n"))
    results = begun(tmp_path / "there")
    results.complete(KEYS, lambda **_: {"by": "second"})
    assert [trial["by"] for trial in results.trials()] == ["first", "first", "second", "second"]
    assert (tmp_path / "there/table.md").read_text() == "4 trials"


def test_two_workers_share_the_trials(tmp_path):
    both, seeds = threading.Barrier(2, timeout=60), []

    def run(variant, seed):
        both.wait()
        seeds.append(seed)
        return {}

    workers = [threading.Thread(target=begun(tmp_path).complete, args=(KEYS, run)) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    kept = json.loads((tmp_path / "results.json").read_bytes())["trials"]
    assert sorted(seeds) == sorted(trial["seed"] for trial in kept) == [0, 1, 2, 3]


def test_results_are_never_mixed_or_overwritten(tmp_path):
    begun(tmp_path, steps=1)
    begun(tmp_path, steps=2).complete(KEYS, lambda **_: {})  # nothing had run yet
    saved = (tmp_path / "results.json").read_bytes()
    with pytest.raises(InputError, match="began with steps 2, not 3"):
        begun(tmp_path, steps=3)
    with pytest.raises(InputError, match="holds the results of test"):
        begun(tmp_path, "other", steps=2)
    (tmp_path / "results.json").write_bytes(saved[:-9])
    with pytest.raises(InputError, match="damaged"):
        begun(tmp_path, steps=2)
    assert (tmp_path / "results.json").read_bytes() == saved[:-9]


@pytest.mark.parametrize(
    ("variant", "message"),
    [("lisaa", "unknown variant"), ("lisa+5", "must look like"), ("flatten+truncation=2", "truncation")],
)
def test_a_wrong_variant_is_named(variant, message):
    with pytest.raises(InputError, match=message):
        trials.attention_of(variant)
