"""Breast imaging for research: from the scanner's files to segmented and measured lesions.

Public names are imported on first use, so that `import lobule` is fast and needs no PyTorch. They are
declared in `__init__.pyi`.
"""

from typing import Any

import lazy_loader

from lobule.core.extras import require_extra

_import_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_TRAINING_FUNCTIONS = ("explain", "import_nnunet", "train")


def __getattr__(name: str) -> Any:
    try:
        return _import_attribute(name)
    except ModuleNotFoundError:
        if name not in _TRAINING_FUNCTIONS:
            raise

    # `help(lobule)` and `from lobule import *` access every name, so only a call may fail.
    def call_with_extra(*arguments: Any, **options: Any) -> Any:
        """Requires the `train` extra."""
        with require_extra("train", name):
            function = _import_attribute(name)
        return function(*arguments, **options)

    return call_with_extra
