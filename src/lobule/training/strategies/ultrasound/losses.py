"""The ultrasound model's losses."""

from torch import Tensor

from lobule.training.losses import MIN_MASK_PIXELS, compute_bce_dice_loss, compute_bce_loss


def has_lesion(target: Tensor) -> Tensor:
    """Return 1 for each mask with at least `MIN_MASK_PIXELS`, and otherwise 0."""
    return (target.sum(dim=(1, 2, 3)) >= MIN_MASK_PIXELS).float()


def compute_mask_loss(logits: Tensor, target: Tensor) -> Tensor:
    return compute_bce_dice_loss(logits, target, per_image=True, min_mask_pixels=MIN_MASK_PIXELS)


def compute_presence_loss(logits: Tensor, target: Tensor) -> Tensor:
    return compute_bce_loss(logits, _smooth_labels(has_lesion(target)))


def compute_diagnosis_loss(logits: Tensor, is_malignant: Tensor, has_diagnosis: Tensor) -> Tensor:
    """Return the mean cross-entropy over the batch, in which a sample without a diagnosis counts as 0."""
    return compute_bce_loss(logits, _smooth_labels(is_malignant), has_diagnosis) * has_diagnosis.mean()


def _smooth_labels(labels: Tensor) -> Tensor:
    """Soft targets keep a score graded, where a few hundred images would drive it to 0 or 1."""
    return 0.03 + 0.94 * labels
