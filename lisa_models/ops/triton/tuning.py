"""The ways in which each kernel may be compiled. Triton's autotuner times them on the card.

The first is taken untimed, in deterministic mode. None changes the number of programs or a buffer's size.
"""

from triton import Config

from lisa_models.ops.triton.layer import Layer


def candidates(kernel: str, layer: Layer) -> list[Config]:
    def rows(*choices: tuple[int, int, int]) -> list[Config]:
        configs = [Config({"ROWS": count}, warps, stages) for count, warps, stages in choices]
        return list({str(config): config for config in configs}.values())

    if kernel in ("measure", "unmap"):  # whole tokens, 8 or 16 numbers for each thread
        width = layer.PADDED_C
        return rows(*((max(size // width, 1), max(warps, width // 512), 1) for size, warps in _WHOLE_TOKENS))
    if kernel == "sum_filter_gradients":
        return rows(*((size // layer.PAD, warps, 1) for size, warps in [(1024, 4), (2048, 8), (512, 2)]))
    if kernel == "add_up_summaries":  # a sample with many heads would not launch it, and so cannot time it
        return rows((8, 4, 1))
    if kernel in ("add_up_z", "add_up_weights"):
        return rows((64, 4, 1), (128, 8, 1))
    warps = 8 if layer.PAD > 64 else 4
    if kernel in ("summarise", "sum_gradients"):
        return rows((32, warps, 1), (64, warps, 1), (32, warps, 2))
    return [Config({"CHUNK": chunk}, warps, stages) for chunk, stages in [(32, 1), (16, 1), (32, 2)]]


_WHOLE_TOKENS = [(1024, 4), (2048, 4), (2048, 8)]
