"""What a series description or a file name suggests. This is weak evidence: names vary by site."""

import re
from collections.abc import Collection

from lobule.core.mri import Role


def _compile_word(pattern: str) -> re.Pattern[str]:
    """Match `pattern` as a whole word. Digits and separators end a word, as in post2 and t1_fs."""
    return re.compile(rf"(?<![^\W\d_])(?:{pattern})(?![^\W\d_])", re.IGNORECASE)


# In order of precedence: "T1 dyn SUB" is a subtraction.
ROLE_PATTERNS: dict[Role, re.Pattern[str]] = {
    "segmentation": _compile_word(r"seg|segmentation|masks?|labels?|lesions|roi|voi|gt"),
    "localizer": _compile_word(r"loc|locali[sz]er|locator|scout|survey|calibration"),
    "derived": _compile_word(
        r"sub(?!-[a-z]*\d)|subs|subtr[a-z]*|mips?|ser|pe|ttp|pei|wash.?(in|out)|curves?|eadc|exponential"
    ),
    "adc": _compile_word(r"d?adc|apparent.diffusion.coefficient"),
    "dwi": _compile_word(r"dwi?|diff|diffusion|trace|dti"),
    "t2": _compile_word(r"t2(?!\d)w?|stir|tirm"),
    "dce": _compile_word(
        r"dce|dyn|dyna[a-z]*|(pre|post)(con|contrast|gad)?|phase|ph|early|late|delayed|pass|vibrant"
        r"|(acq|aqc)(?=[-_]?\d)"
    ),
    "t1": _compile_word(r"t1(?!\d)w?"),
}
TECHNIQUE_PATTERN = _compile_word(r"ax|axial|tra|sag|sagittal|cor|coronal|fs|3d|\d+(st|nd|rd|th)")
PRE_CONTRAST_PATTERN = _compile_word(r"pre(con|contrast|gad)?|baseline")
POST_CONTRAST_PATTERN = re.compile(
    r"(?<![a-z])(post(con|contrast|gad)?|gd|gado?|ce-[a-z]+|early|late|delayed)(?![a-z])|\+\s?c(?![a-z])",
    re.IGNORECASE,
)
# "Pre" and "post" in these phrases refer to treatment, not to contrast.
TREATMENT_PATTERN = _compile_word(r"(pre|post)[-_ ]?(nact?|treatment|therapy|chemo|op|surgery|tx|biopsy|bx)")
EARLY_PATTERN = _compile_word(r"early")
LATE_PATTERN = _compile_word(r"late|delayed")
# Labels of a patient or visit, which say nothing about the sequence: sub-01, ses-pre, visit2, a date, or
# an I-SPY visit such as T2 before a DCE word.
IDENTITY_PATTERN = re.compile(
    r"^sub-[A-Za-z0-9]+(?=_)|^sub_?\d{2,}(?=[-_])|(?<!\d)(19|20)\d{6}(?!\d)"
    r"|(?<![A-Za-z0-9])T[023](?=[-_](?i:dce|dyn|acq|aqc))"
    r"|(?i:(?<![a-z])(ses-[a-z0-9]+|(visit|vis|session|exam|study|patient|subject|case|id)[-_]?\d+))"
    rf"|(?i:{TREATMENT_PATTERN.pattern})"
)

UNUSED_COMPONENTS = ("opposed-phase", "fat", "real", "imaginary", "phase")
DIXON_DESCRIPTION_PATTERN = re.compile(
    r"^(water|fat|inphase|outphase):|dixon.*[_ ](w|f|in|opp|water|fat)$", re.IGNORECASE
)
# The postfixes of dcm2niix, and the `part` entity of BIDS.
COMPONENT_POSTFIX_PATTERN = re.compile(
    r"_(ph|real|imaginary|water|fat|inphase|outphase)$|_part-(phase|real|imag)_", re.IGNORECASE
)
COMPONENT_WORDS = {
    **dict.fromkeys(("water", "w"), "water"),
    **dict.fromkeys(("fat", "f"), "fat"),
    **dict.fromkeys(("inphase", "in"), "in-phase"),
    **dict.fromkeys(("outphase", "opp"), "opposed-phase"),
    **dict.fromkeys(("ph", "phase"), "phase"),
    **dict.fromkeys(("imaginary", "imag"), "imaginary"),
    "real": "real",
}

# Values of ImageType and ScanOptions that distinguish reconstructions of one acquisition.
RECONSTRUCTION_MARKERS = frozenset(("ND", "DIS2D", "DIS3D", "NORM", "MOCO", "FIL", "FILTERED_GEMS"))
RECONSTRUCTION_PATTERN = re.compile(r"(?<![A-Za-z0-9])(ND|NORM|(?i:moco)|ORIG)(?![A-Za-z])|^(PU|SC)(?=:)")


def infer_role(name: str) -> Role | None:
    """Return the role that the words in `name` suggest, if any."""
    return next((role for role, pattern in ROLE_PATTERNS.items() if pattern.search(name)), None)


def infer_component(name: str, pattern: re.Pattern[str] = DIXON_DESCRIPTION_PATTERN) -> str:
    """Return the Dixon or complex component that `pattern` finds in `name`; empty if there is none."""
    match = pattern.search(name)
    return COMPONENT_WORDS[(match[1] or match[2]).lower()] if match else ""


def infer_reconstruction(name: str) -> frozenset[str]:
    """Return the reconstruction markers in `name`, such as Siemens' _ND and GE's ORIG."""
    return frozenset(match[0].upper() for match in RECONSTRUCTION_PATTERN.finditer(name))


def rank_reconstruction(markers: Collection[str]) -> tuple[object, ...]:
    """Return a sort key that prefers corrected distortion and shading, and no motion correction."""
    return "MOCO" in markers, "ND" in markers, "NORM" not in markers, sorted(markers)


def mask_identity(stem: str) -> str:
    """Return `stem` with each character of a patient or visit label replaced by '#'."""
    return IDENTITY_PATTERN.sub(lambda match: "#" * len(match[0]), stem)


def is_named_pre_contrast(name: str) -> bool:
    """Return whether `name` says that its image was acquired before injection."""
    name = mask_identity(name)
    return bool(PRE_CONTRAST_PATTERN.search(name)) and not POST_CONTRAST_PATTERN.search(name)


def is_named_post_contrast(name: str) -> bool:
    """Return whether `name` says that its image was acquired after injection."""
    name = mask_identity(name)
    return bool(POST_CONTRAST_PATTERN.search(name)) and not PRE_CONTRAST_PATTERN.search(name)


def find_sequence_start(stem: str) -> int:
    """Return the index in `stem` of the first word about its sequence or phase, or its length."""
    masked = mask_identity(stem)
    patterns = (TECHNIQUE_PATTERN, *ROLE_PATTERNS.values())
    return min(
        (match.start() for pattern in patterns if (match := pattern.search(masked))), default=len(stem)
    )


def strip_sequence_words(name: str) -> str:
    """Return `name` with a space for each word about its sequence, phase or reconstruction."""
    patterns = (COMPONENT_POSTFIX_PATTERN, RECONSTRUCTION_PATTERN, TECHNIQUE_PATTERN, *ROLE_PATTERNS.values())
    for pattern in patterns:
        name = pattern.sub(" ", name)
    return name


def split_words(name: str) -> list[str]:
    """Return the runs of letters and of digits in `name`, in lower case."""
    return re.findall(r"\d+|[^\W\d_]+", name.lower())


def get_phase_sort_key(stem: str) -> tuple[int, list[str]]:
    """Return a key that orders pre, early, unnamed and late phases; within each, post2 before post10."""
    masked = mask_identity(stem)
    if is_named_pre_contrast(stem):
        stage = 0
    elif EARLY_PATTERN.search(masked):
        stage = 1
    else:
        stage = 3 if LATE_PATTERN.search(masked) else 2
    return stage, [word.zfill(12) for word in split_words(stem)]
