"""The published softmax models from which `lisa linearize` makes weights for the hosts that have none."""

TEACHERS = {
    "lisa_deit_tiny": "deit_tiny_patch16_224.fb_in1k",
    "lisa_deit_tiny_384": "deit_tiny_patch16_224.fb_in1k",
    "lisa_deit_small": "deit_small_patch16_224.fb_in1k",
    "lisa_deit_base": "deit_base_patch16_224.fb_in1k",
    "lisa_vit_tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "lisa_vit_small": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "lisa_vit_base": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "lisa_vit_large": "vit_large_patch16_224.augreg_in21k_ft_in1k",
    "lisa_swin_tiny": "swin_tiny_patch4_window7_224.ms_in1k",
    "lisa_swin_small": "swin_small_patch4_window7_224.ms_in1k",
    "lisa_swin_base": "swin_base_patch4_window7_224.ms_in1k",
}


def making_weights(name: str, use: str) -> str:
    """A sentence with the command that makes weights for `name`. `use` is filled in with their folder."""
    name = name.partition(".")[0]
    folder, size = f"runs/{name}", " --img-size 384" if name.endswith("_384") else ""
    command = f"lisa linearize {TEACHERS.get(name, 'CHECKPOINT')} PICTURES --output {folder}{size}"
    teacher = "" if name in TEACHERS else "CHECKPOINT is the softmax host's published checkpoint and "
    return (
        f"Make them with `{command}`, where {teacher}PICTURES is a folder of any pictures, "
        f"and then {use.format(folder)}"
    )
