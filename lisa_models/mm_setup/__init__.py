"""Installing and checking the OpenMMLab stack.

This stands apart from `lisa_models.mm`, which cannot be imported until that stack works.
"""
