"""Fitting a student with a linear attention to its teacher: `lisa linearize`. Start at `conversion.py`."""
