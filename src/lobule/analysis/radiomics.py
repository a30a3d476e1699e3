"""Radiomics features for each lesion of a case, and the parameter file that configures them."""

import tomllib
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from lobule.analysis.findings import Findings, require_study_data
from lobule.analysis.mri_findings import MriFindings
from lobule.analysis.ultrasound_findings import UltrasoundFindings
from lobule.core.errors import InputError, wrap_read_errors
from lobule.core.extras import require_extra
from lobule.core.image import Image, LabelMap
from lobule.measure.diffusion import compute_adc_map
from lobule.measure.kinetics import compute_subtraction
from lobule.measure.radiomics import PLANAR_FAMILIES, Family, FeatureSettings, extract_features
from lobule.models.card import format_validation_error
from lobule.processing.intensity import to_gray

MriImageName = Literal["pre", "early", "late", "subtraction", "adc"]


class MriSettings(FeatureSettings):
    """The `[mri]` table of a parameter file."""

    families: Annotated[tuple[Family, ...], Field(min_length=1)] = ("morphology", *PLANAR_FAMILIES)
    spacing_mm: Annotated[float, Field(ge=0)] = 1
    images: tuple[MriImageName, ...] = get_args(MriImageName)


class UltrasoundSettings(FeatureSettings):
    """The `[ultrasound]` table of a parameter file."""

    @field_validator("families")
    @classmethod
    def _check_families(cls, families: tuple[Family, ...]) -> tuple[Family, ...]:
        if unsupported := [family for family in families if family not in PLANAR_FAMILIES]:
            raise ValueError(f"{unsupported[0]} is defined only in 3D")
        return families


class RadiomicsParameters(BaseModel):
    """The content of a parameter file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    mri: MriSettings = MriSettings()
    ultrasound: UltrasoundSettings = UltrasoundSettings()


def check_radiomics(parameters: str | Path | None = None) -> RadiomicsParameters:
    """Check that the `radiomics` extra is installed, and return the settings in the TOML file `parameters`.

    Raises:
        InputError: The extra is missing, or the file is unreadable or invalid.
    """
    with require_extra("radiomics", "radiomics"):
        import_module("zrad")
    if parameters is None:
        return RadiomicsParameters()
    with wrap_read_errors(parameters, "a TOML parameter file"):
        content = tomllib.loads(Path(parameters).read_text("utf-8-sig"))
    try:
        return RadiomicsParameters.model_validate(content)
    except ValidationError as error:
        raise InputError(format_validation_error(error), parameters) from error


def compute_radiomics(findings: Findings, parameters: str | Path | None = None) -> list[dict[str, Any]]:
    """Return a row for each lesion and image, with "case", "lesion", "image" and the features by IBSI tag.

    Args:
        findings: Results that have their study.
        parameters: A TOML file that overrides the default settings.

    Raises:
        InputError: See `check_radiomics`; or `findings` were loaded without their study.
    """
    settings = check_radiomics(parameters)
    if findings.mask is None or not findings.lesions:
        return []
    feature_settings: FeatureSettings
    if isinstance(findings, MriFindings):
        feature_settings, images = settings.mri, dict(_list_mri_images(findings, settings.mri.images))
    else:
        assert isinstance(findings, UltrasoundFindings)
        feature_settings = settings.ultrasound
        images = {"b_mode": Image(to_gray(findings.pixels), findings.mask.grid)}
    rows = []
    for lesion in findings.lesions:
        mask = LabelMap(findings.mask.array == lesion.id, findings.mask.grid)
        for name, image in images.items():
            # A lesion has no ADC where the DWI does not cover it.
            if name != "adc" or getattr(lesion, "adc", None) is not None:
                features = extract_features(image, mask, feature_settings)
                rows.append({"case": findings.case, "lesion": lesion.id, "image": name, **features})
    return rows


def _list_mri_images(findings: MriFindings, names: tuple[MriImageName, ...]) -> Iterator[tuple[str, Image]]:
    """Yield each of the images in `names` that the study has."""
    phases = dict(zip(("pre", "early", "late"), findings.phases, strict=False))
    for name in names:
        if name in phases:
            yield name, phases[name]
        elif name == "subtraction":
            yield (
                name,
                Image(compute_subtraction(phases["pre"].array, phases["early"].array), phases["pre"].grid),
            )
        elif name == "adc" and (adc_map := compute_adc_map(require_study_data(findings.context).study)):
            yield name, adc_map
