"""The ways in which each kernel may be compiled. Triton's autotuner times them on the card.

The first is taken untimed, in deterministic mode. None changes the number of programs or a buffer's size.
"""

from triton import Config

from lisa_models.ops.lisa.triton.layer import Layer


def candidates(kernel: str, layer: Layer) -> list[Config]:
    """Any after the first took at least a tenth less time on an H200, in bf16, for some layer."""

    def rows(*choices: tuple[int, int, int]) -> list[Config]:
        configs = [Config({"ROWS": count}, warps, stages) for count, warps, stages in choices]
        return list({str(config): config for config in configs}.values())

    if kernel in ("measure", "unmap"):  # whole tokens, 8 or 16 numbers for each thread
        width, choices = layer.PADDED_C, (4,) if kernel == "measure" else (4, 2)
        return rows(*((max(1024 // width, 1), max(warps, width // 512), 1) for warps in choices))
    if kernel == "sum_filter_gradients":
        return rows((1024 // layer.PAD, 4, 1))
    if kernel.startswith("add_up"):
        return rows((8 if kernel == "add_up_summaries" else 64, 4, 1))
    warps = 8 if layer.PAD > 64 else 4
    if kernel in ("summarise", "sum_gradients"):
        longer = (64, warps, 3) if kernel == "summarise" else (128 if layer.BF16 else 64, warps, 1)
        return rows((32, warps, 1), longer)
    limits = (None, 168) if kernel == "read_out" else (None,)  # with 168 registers, a third program fits
    return [Config({"CHUNK": 32}, warps, 1, maxnreg=limit) for limit in limits]
