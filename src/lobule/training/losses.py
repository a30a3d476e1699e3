"""Segmentation losses. Tensors have the shape (batch, masks, *spatial)."""

from torch import Tensor
from torch.nn import functional as F

MIN_MASK_PIXELS = 12  # A crop that shows less of a mask counts as showing none.


def compute_bce_loss(logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return the mean binary cross-entropy, weighted by `weight` if given.

    This form is several times faster on a CPU than `binary_cross_entropy_with_logits`.
    """
    losses = F.softplus(logits) - logits * target
    return losses.mean() if weight is None else (losses * weight).sum() / weight.sum().clamp(min=1)


def compute_soft_dice(
    probability: Tensor, target: Tensor, smoothing: float, per_image: bool = False
) -> Tensor:
    """Return the Dice of each mask, of shape (batch, masks) if `per_image` and else (1, masks)."""
    intersection = _sum_pixels(probability * target, per_image)
    total = _sum_pixels(probability, per_image) + _sum_pixels(target, per_image)
    return (2 * intersection + smoothing) / (total + smoothing)


def compute_bce_dice_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    bce_weight: float = 1,
    dice_weight: float = 1,
    smoothing: float = 1,
    per_image: bool = False,
    min_mask_pixels: float = 0,
) -> Tensor:
    """Return `bce_weight` × cross-entropy + `dice_weight` × (1 − Dice), summed over masks.

    Args:
        logits: The network's output.
        target: Foreground fractions from 0 to 1.
        weight: 1 where the label is known and 0 elsewhere, of shape (batch, 1, *spatial).
        bce_weight: The factor of the cross-entropy term.
        dice_weight: The factor of the Dice term.
        smoothing: Added to the numerator and the denominator of Dice.
        per_image: Average Dice over images, so that small masks count as much as large ones. By default
            pixels are pooled over the batch, so that empty patches count too.
        min_mask_pixels: The Dice term omits masks whose target has fewer pixels.
    """
    loss = bce_weight * compute_bce_loss(logits, target, weight)
    if not dice_weight:
        return loss
    probability = logits.sigmoid()
    if weight is not None:
        probability, target = probability * weight, target * weight
    is_present = _sum_pixels(target, per_image) >= min_mask_pixels
    dice_losses = (1 - compute_soft_dice(probability, target, smoothing, per_image)) * is_present
    return loss + dice_weight * (dice_losses.sum(0) / is_present.sum(0).clamp(min=1)).sum()


def compute_tversky_loss(
    probability: Tensor,
    target: Tensor,
    false_positive_weight: float,
    false_negative_weight: float,
    smoothing: float,
) -> Tensor:
    """Return 1 − the Tversky index, with soft counts pooled over the batch."""
    true_positives = (probability * target).sum()
    false_positives = probability.sum() - true_positives
    false_negatives = target.sum() - true_positives
    errors = false_positive_weight * false_positives + false_negative_weight * false_negatives
    return 1 - (true_positives + smoothing) / (true_positives + errors + smoothing)


def _sum_pixels(values: Tensor, per_image: bool) -> Tensor:
    sums = values.sum(tuple(range(2, values.ndim)))
    return sums if per_image else sums.sum(0, keepdim=True)
