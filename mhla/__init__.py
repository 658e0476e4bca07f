"""Learn one layer of multi-head linear attention exactly, and certify the result.

After Yau et al., "Learning Linear Attention in Polynomial Time" (arXiv:2410.10101).
"""

import sys

if sys.argv[:1] == ["-m"]:  # Python is still looking for the module to run
    from lisa_launcher import prepare_if_main

    prepare_if_main(__name__)

from .certificate import Certificate, Counterexample, certify
from .errors import InputError
from .model import MHLA
from .regressor import MHLARegressor

__all__ = ["MHLA", "Certificate", "Counterexample", "InputError", "MHLARegressor", "certify"]
