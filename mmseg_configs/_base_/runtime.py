_base_ = "mmseg::_base_/default_runtime.py"

custom_imports = dict(imports=["lisa_models.mm"])
custom_hooks = [dict(type="InputCheckHook", include_trained=True)]  # the benchmark fixes its split
env_cfg = dict(allow_tf32=True)  # on a GPU; in plain fp32 the attention kernels are at their slowest
