"""Cine loops stored as MPEG-2, H.264 or HEVC, which pydicom leaves undecoded."""

import tempfile
import threading
from pathlib import Path

import cv2
from pydicom.dataset import Dataset
from pydicom.encaps import generate_frames

from lobule.core.errors import InputError
from lobule.core.grid import Array
from lobule.core.limits import PIXELS


class VideoDecoder:
    """Decodes sequentially, and restarts for an earlier frame, because seeking is not exact."""

    def __init__(self, dataset: Dataset) -> None:
        self._capture = cv2.VideoCapture()
        self._directory = tempfile.TemporaryDirectory()
        self._path = Path(self._directory.name) / "video"
        content = next(generate_frames(dataset.PixelData, number_of_frames=1))
        # FFmpeg would also accept a playlist, and open its entries. MPEG and MP4 begin with a zero byte,
        # and a transport stream with the byte 47, after a time stamp on Blu-ray.
        if not (content.startswith((b"\x00", b"\x47")) or content[4:5] == b"\x47"):
            raise InputError("its video is not MPEG-2, H.264 or HEVC, or is damaged")
        self._path.write_bytes(content)
        self._next_index = 0
        self._lock = threading.Lock()

    def read_frame(self, index: int) -> Array:
        """Decode frame `index` as RGB. Raise InputError if the video ends before it."""
        with self._lock:
            if index < self._next_index or not self._capture.isOpened():
                self._capture.open(str(self._path), cv2.CAP_FFMPEG)
                self._next_index = 0
            width, height = map(self._capture.get, (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT))
            PIXELS.require(width * height)
            while self._next_index <= index:
                if not self._capture.grab():
                    raise InputError(f"the video ends or is damaged at frame {self._next_index + 1}")
                self._next_index += 1
            return cv2.cvtColor(self._capture.retrieve()[1], cv2.COLOR_BGR2RGB)
