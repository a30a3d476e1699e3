"""PyTorch networks."""

import warnings

# Importing timm triggers this warning, which users cannot act on.
warnings.filterwarnings("ignore", "`torch.jit.interface` is deprecated")
