"""Static HTML reports, thumbnails and overlays."""
