"""The BI-RADS descriptors of an ultrasound lesion."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class LesionDescriptors:
    """Four BI-RADS labels and the unitless measurements behind them. An unknown value is None."""

    shape: Literal["oval", "round", "irregular"] | None = None
    margin: Literal["circumscribed", "not circumscribed"] | None = None
    echo_pattern: Literal["anechoic", "hypoechoic", "isoechoic", "hyperechoic", "heterogeneous"] | None = None
    posterior_features: Literal["none", "enhancement", "shadowing"] | None = None
    solidity: float | None = None
    ellipse_overlap: float | None = None
    axis_ratio: float | None = None
    margin_sharpness: float | None = None
    echo_ratio: float | None = None
    echo_heterogeneity: float | None = None
    posterior_ratio: float | None = None
