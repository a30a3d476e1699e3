"""The networks of the ultrasound lesion and malignancy models."""

from collections.abc import Sequence

import torch
from timm.layers.norm_act import freeze_batch_norm_2d
from torch import Tensor, nn
from torch.nn import functional as F

from lobule.networks.blocks.convolution import ConvolutionFactory
from lobule.networks.encoders import Encoder
from lobule.networks.unet import DecoderConfig, UNet

POOLED_LEVEL_COUNT = 2  # The coarsest encoder levels, whose means describe a box view.
DIAGNOSIS_DROPOUT = 0.2


class UltrasoundNet(UNet):
    """Segments lesions in inputs of shape (batch, 2, height, width): gray levels and the prompt channel.

    The outputs are the logits of the mask, (batch, 1, height, width), and of a lesion's presence, (batch,).
    In training mode, a network with a diagnosis head also returns the logits of malignancy, (batch,). That
    auxiliary output adapts the encoder for `MalignancyNet`, and is not exported.
    """

    def __init__(self, encoder: Encoder, widths: Sequence[int], has_diagnosis_head: bool = False) -> None:
        super().__init__(encoder, widths, DecoderConfig.create_additive(ConvolutionFactory(), smooth=True))
        self.presence_head = nn.Conv2d(widths[1], 1, 1)
        self.diagnosis_head = (
            _create_zero_head(_count_pooled_features(encoder)) if has_diagnosis_head else None
        )

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        features = self.encoder(_standardize_gray(inputs))
        logits, decoded = self.decode_features(features, inputs)
        # Presence depends on the strongest local evidence; an average would learn to identify the scanner.
        presence = torch.logsumexp(self.presence_head(decoded[1]).float().flatten(1), dim=1) - 5
        if self.diagnosis_head is None or not self.training:
            return logits, presence
        diagnosis = self.diagnosis_head(F.dropout(_pool_features(features), DIAGNOSIS_DROPOUT))
        return logits, presence, diagnosis[:, 0].float()


class MalignancyNet(nn.Module):
    """Logistic regression on the pooled features of a frozen encoder.

    The input is a box view, (batch, 2, height, width). The output is the calibrated logit, (batch,).
    """

    feature_mean: Tensor
    feature_scale: Tensor
    prior_weight: Tensor  # The L2 penalty is on the distance of the head's weights from these.
    calibration: Tensor  # The slope and intercept that are applied to the head's logit.

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = freeze_batch_norm_2d(encoder).requires_grad_(False)  # type: ignore[no-untyped-call]
        feature_count = _count_pooled_features(encoder)
        self.head = _create_zero_head(feature_count)
        self.register_buffer("feature_mean", torch.zeros(feature_count))
        self.register_buffer("feature_scale", torch.ones(feature_count))
        self.register_buffer("prior_weight", torch.zeros(1, feature_count))
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def forward(self, view: Tensor) -> Tensor:
        logits = self.classify_features(self.extract_features(view))
        return self.calibration[0] * logits + self.calibration[1]

    def extract_features(self, view: Tensor) -> Tensor:
        """Return the pooled encoder features of `view`."""
        return _pool_features(self.encoder(_standardize_gray(view)))

    def classify_features(self, features: Tensor) -> Tensor:
        """Return the uncalibrated logits of a result of `extract_features`."""
        logits: Tensor = self.head((features - self.feature_mean) * self.feature_scale)
        return logits[:, 0]


def _count_pooled_features(encoder: Encoder) -> int:
    return sum(encoder.widths[-POOLED_LEVEL_COUNT:])


def _create_zero_head(feature_count: int) -> nn.Linear:
    head = nn.Linear(feature_count, 1)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head


def _pool_features(features: Sequence[Tensor]) -> Tensor:
    """Concatenate the normalized spatial means of the coarsest levels, coarsest first."""
    means = [level.mean(dim=(2, 3)) for level in features[::-1][:POOLED_LEVEL_COUNT]]
    return torch.cat([F.layer_norm(mean, (int(mean.shape[1]),)) for mean in means], dim=1)


def _standardize_gray(inputs: Tensor) -> Tensor:
    """Remove the scanner's gain. As part of the graph, this is the same in training and inference."""
    gray = inputs[:, :1] - inputs[:, :1].mean(dim=(2, 3), keepdim=True)
    gray = gray / (gray.square().mean(dim=(2, 3), keepdim=True) + 1e-4).sqrt()
    return torch.cat([gray, inputs[:, 1:]], dim=1).contiguous(memory_format=torch.channels_last)
