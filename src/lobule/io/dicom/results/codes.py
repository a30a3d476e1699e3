"""Coded concepts. Those that no standard scheme defines are in Lobule's private scheme."""

from typing import NamedTuple

from pydicom.dataset import Dataset

from lobule.io.dicom.results.context import create_item

PRIVATE = "99LOBULE"


class Code(NamedTuple):
    """A coded concept. pydicom's class is not used, because its package imports all code dictionaries."""

    value: str
    scheme: str
    meaning: str

    def to_sequence(self) -> list[Dataset]:
        """Return the value of a code sequence attribute."""
        return [
            create_item(CodeValue=self.value, CodingSchemeDesignator=self.scheme, CodeMeaning=self.meaning)
        ]


SEGMENTATION = Code("113076", "DCM", "Segmentation")
PROCESSING_SOURCE = Code("121322", "DCM", "Source image for image processing operation")

REPORT = Code("126000", "DCM", "Imaging Measurement Report")
LANGUAGE = Code("121049", "DCM", "Language of Content Item and Descendants")
ENGLISH = Code("en-US", "RFC5646", "English (United States)")
OBSERVER_TYPE = Code("121005", "DCM", "Observer Type")
DEVICE = Code("121007", "DCM", "Device")
DEVICE_UID = Code("121012", "DCM", "Device Observer UID")
DEVICE_NAME = Code("121013", "DCM", "Device Observer Name")
PROCEDURE_REPORTED = Code("121058", "DCM", "Procedure reported")
IMAGING_MEASUREMENTS = Code("126010", "DCM", "Imaging Measurements")
QUALITATIVE_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
SUPPLEMENT = Code("SUPPLEMENT", PRIVATE, "Supplementary measurements")
MEASUREMENT_GROUP = Code("125007", "DCM", "Measurement Group")
TRACKING_ID = Code("112039", "DCM", "Tracking Identifier")
TRACKING_UID = Code("112040", "DCM", "Tracking Unique Identifier")
FINDING_CATEGORY = Code("276214006", "SCT", "Finding category")
FINDING = Code("121071", "DCM", "Finding")
FINDING_SITE = Code("363698007", "SCT", "Finding Site")
SITE_LATERALITY = Code("272741003", "SCT", "Laterality")
REFERENCED_SEGMENT = Code("121191", "DCM", "Referenced Segment")
REFERENCED_FRAME = Code("121214", "DCM", "Referenced Segmentation Frame")
SOURCE_SERIES = Code("121232", "DCM", "Source Series for Segmentation")
SOURCE_IMAGE = Code("121233", "DCM", "Source Image for Segmentation")
MEASUREMENT_SOURCE = Code("121112", "DCM", "Source of Measurement")

BREAST = Code("76752008", "SCT", "Breast")
LATERALITY = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}
TISSUE = Code("85756007", "SCT", "Tissue")
# The category and type of each kind of segment.
PROPERTIES = {
    "lesions": (
        Code("49755003", "SCT", "Morphologically Abnormal Structure"),
        Code("52988006", "SCT", "Lesion"),
    ),
    "breast": (Code("91723000", "SCT", "Anatomical Structure"), BREAST),
    "fgt": (TISSUE, TISSUE),
}
PROCEDURES = {
    "mri": Code("241615005", "SCT", "MRI of breast"),
    "ultrasound": Code("47079000", "SCT", "Ultrasonography of breast"),
}
ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
COMMENT = Code("121106", "DCM", "Comment")

LONG_AXIS = Code("103339001", "SCT", "Long axis")
SHORT_AXIS = Code("103340004", "SCT", "Short axis")
AREA = Code("42798000", "SCT", "Area")
VOLUME = Code("118565006", "SCT", "Volume")
DEPTH = Code("121243", "DCM", "Distance from skin")
ADC = Code("113041", "DCM", "Apparent Diffusion Coefficient")
DENSITY = Code("111046", "DCM", "Percent Fibroglandular Tissue")
FTV = Code("FTV", PRIVATE, "Functional tumour volume")
FTV_WASHOUT = Code("FTV-WASHOUT", PRIVATE, "Functional tumour volume with SER above 0.9")
PE = Code("PE", PRIVATE, "Early percent enhancement")
SER = Code("SER", PRIVATE, "Signal enhancement ratio")
BPE = Code("BPE", PRIVATE, "Background parenchymal enhancement")
CONFIDENCE = Code("CONFIDENCE", PRIVATE, "Model confidence")
LESION_COUNT = Code("LESIONS", PRIVATE, "Number of lesions")
MALIGNANCY = Code("MALIGNANCY", PRIVATE, "Malignancy score (research use only)")
# The unitless measurements behind the descriptors, by field of LesionDescriptors.
DESCRIPTOR_MEASUREMENTS = {
    "solidity": Code("SOLIDITY", PRIVATE, "Solidity"),
    "ellipse_overlap": Code("ELLIPSE-OVERLAP", PRIVATE, "Overlap with the fitted ellipse"),
    "axis_ratio": Code("AXIS-RATIO", PRIVATE, "Axis ratio"),
    "margin_sharpness": Code("MARGIN-SHARPNESS", PRIVATE, "Margin sharpness"),
    "echo_ratio": Code("ECHO-RATIO", PRIVATE, "Echo ratio"),
    "echo_heterogeneity": Code("ECHO-HETEROG", PRIVATE, "Echo heterogeneity"),
    "posterior_ratio": Code("POSTERIOR-RATIO", PRIVATE, "Posterior echo ratio"),
}
# The concept name of each descriptor, and the code of each of its labels.
DESCRIPTORS = {
    "shape": Code("300842002", "SCT", "Shape"),
    "margin": Code("111037", "DCM", "Margins"),
    "echo_pattern": Code("111360", "DCM", "Echo pattern"),
    "posterior_features": Code("111366", "DCM", "Posterior acoustic features"),
}
DESCRIPTOR_LABELS = {
    "oval": Code("84360004", "SCT", "Ovoid shape (Oval)"),
    "round": Code("42700002", "SCT", "Round shape"),
    "irregular": Code("49608001", "SCT", "Irregular"),
    "circumscribed": Code("129738007", "SCT", "Circumscribed lesion"),
    "not circumscribed": Code("RID34355", "RADLEX", "Non-circumscribed margin"),
    "anechoic": Code("111361", "DCM", "Anechoic"),
    "hyperechoic": Code("111362", "DCM", "Hyperechoic"),
    "hypoechoic": Code("111364", "DCM", "Hypoechoic"),
    "isoechoic": Code("111365", "DCM", "Isoechoic"),
    "heterogeneous": Code("RID6060", "RADLEX", "Heterogeneous"),
    "none": Code("111367", "DCM", "No posterior acoustic features"),
    "enhancement": Code("111368", "DCM", "Posterior enhancement"),
    "shadowing": Code("111369", "DCM", "Posterior shadowing"),
}

ORIENTATION = Code("111354", "DCM", "Orientation")
ORIENTATIONS = {
    "parallel": Code("111355", "DCM", "Parallel"),
    "not parallel": Code("111356", "DCM", "Not parallel"),
}
CURVE = Code("CURVE", PRIVATE, "Delayed phase of the kinetic curve")
CURVES = {
    "persistent": Code("130597", "DCM", "Persistent delayed phase (Type 1) curve"),
    "plateau": Code("130598", "DCM", "Plateau delayed phase (Type 2) curve"),
    "washout": Code("130599", "DCM", "Washout delayed phase (Type 3) curve"),
}

PIXELS = Code("{pixels}", "UCUM", "pixels")
LENGTHS = {"mm": Code("mm", "UCUM", "mm"), "px": PIXELS}
AREAS = {"mm": Code("mm2", "UCUM", "mm2"), "px": PIXELS}
MILLILITERS = Code("ml", "UCUM", "ml")
PERCENT = Code("%", "UCUM", "%")
NO_UNITS = Code("1", "UCUM", "no units")
DIFFUSIVITY = Code("um2/ms", "UCUM", "um2/ms")  # the same as 10⁻³ mm²/s
