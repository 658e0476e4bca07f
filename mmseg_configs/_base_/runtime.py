_base_ = "mmseg::_base_/default_runtime.py"

custom_imports = dict(imports=["lisa_models.mm"])
custom_hooks = [dict(type="InputCheckHook")]
