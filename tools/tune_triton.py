"""Time every Triton kernel under several tunings, on this GPU. The winners belong in ops/triton/plan.py."""

import multiprocessing
from collections import defaultdict

import torch
from triton.errors import TritonError

from lisa_models.analysis.bench.workloads import RIVALS, Case, Workload
from lisa_models.ops.triton.plan import TUNING, Tuning

CASES = [Case("deit-layer", "train", 8, (2048, 2048)), Case("pvt-layer", "train", 128, (224, 224))]
TILES = [(1024, 2), (1024, 4), (2048, 2), (2048, 4), (2048, 8), (4096, 4), (4096, 8), (8192, 4), (8192, 8)]
CANDIDATES = [Tuning(*tile, stages, waves) for tile in TILES for stages in (1, 3) for waves in (2, 4, 8, 16)]
CALLS = 5


def kernel_microseconds(case: Case, tuning: Tuning) -> dict[str, float]:
    TUNING.update(dict.fromkeys(TUNING, tuning))
    workload = Workload(case, RIVALS["lisa"], torch.device("cuda"), torch.bfloat16)
    x = workload.new_input()
    try:
        workload.run(x)
    except TritonError:
        return {}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        workload.run(x, CALLS)
    return {event.key: event.device_time for event in profile.key_averages() if event.key in TUNING}


def main() -> None:
    small = [Case(case.subject, case.mode, 1, (64, 64)) for case in CASES]
    with multiprocessing.get_context("spawn").Pool() as pool:  # compile side by side, then time one at a time
        pool.starmap(kernel_microseconds, [(case, tuning) for case in small for tuning in CANDIDATES[::4]], 1)
    times: dict[str, dict[Tuning, list[float]]] = defaultdict(lambda: defaultdict(list))
    for tuning in CANDIDATES:
        for case in CASES:
            for name, microseconds in kernel_microseconds(case, tuning).items():
                times[name][tuning].append(microseconds)
    print("(elements, warps, stages, waves): microseconds in each case")
    for name, by_tuning in times.items():
        complete = {tuning: found for tuning, found in by_tuning.items() if len(found) == len(CASES)}
        print(name)
        for tuning in sorted(complete, key=lambda tuning: sum(complete[tuning]))[:5]:
            print(f"  {tuple(tuning)}:", *(f"{found:.0f}" for found in complete[tuning]))


if __name__ == "__main__":
    main()
