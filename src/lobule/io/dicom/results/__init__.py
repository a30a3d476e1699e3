"""Writing results as DICOM SEG and SR. Only pydicom is used, because importing highdicom is slow."""
