"""Reading DICOM."""

from lobule.core.extras import hide_modules

# pydicom imports these if they are installed, which adds a third to its import time. It uses them only to
# download its sample files, and does so with urllib otherwise.
with hide_modules("requests", "tqdm"):
    import pydicom  # noqa: F401
