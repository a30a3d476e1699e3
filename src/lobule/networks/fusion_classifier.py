"""FMS-PCNN, which classifies whether a slice position contains a tumour, and its decision-level baseline."""

import torch
from torch import Tensor, nn

from lobule.networks.architecture import Architecture
from lobule.networks.blocks.fusion import PyramidPooling, RelationFusion
from lobule.networks.encoders import create_backbone

HEAD_L2_PENALTY = 1.0  # On the head that is fitted after PCA, relative to the summed loss.


class SequencePath(nn.Module):
    """Maps one sequence's image, of any size, to a vector of `length` features."""

    def __init__(self, settings: Architecture) -> None:
        super().__init__()
        (channels,) = settings.scale_widths(128)
        self.encoder = create_backbone(settings.backbone, 1)
        self.reduce = nn.Conv2d(self.encoder.widths[-1], channels, 1)
        self.pool = PyramidPooling(settings.pyramid)
        self.length = channels * sum(count**2 for count in settings.pyramid)

    def forward(self, image: Tensor) -> Tensor:
        if self.encoder.min_size > 1:
            # As tensors, the amounts follow the input's size in an exported graph.
            rows, columns = (
                (torch.tensor(self.encoder.min_size, device="cpu") - size).clamp(min=0)
                for size in image.shape[2:]
            )
            image = nn.functional.pad(image, (0, columns, 0, rows))  # type: ignore[arg-type]
        return self.pool(self.reduce(self.encoder(image.contiguous(memory_format=torch.channels_last))[-1]))


def _compute_log_odds(scores: Tensor) -> Tensor:
    """Convert two-class scores to one logit, whose sigmoid is the probability of a tumour."""
    return (scores[:, 1:] - scores[:, :1]).float()


class FusionClassifier(nn.Module):
    """Feature-level fusion. Takes one image batch for each sequence, and returns logits of (batch, 1)."""

    def __init__(self, settings: Architecture, sequence_count: int) -> None:
        super().__init__()
        paths = [SequencePath(settings) for _ in range(sequence_count)]
        self.paths = nn.ModuleList(paths)
        self.fusion = RelationFusion(paths[0].length, settings.heads or 4, settings.key_length)
        self.head = nn.Linear(sequence_count * paths[0].length, 2)

    def extract_features(self, *images: Tensor) -> Tensor:
        """Return the fused feature vectors that `head` classifies."""
        return self.fusion(
            torch.stack([path(image) for path, image in zip(self.paths, images, strict=True)], 1)
        )

    def forward(self, *images: Tensor) -> Tensor:
        return _compute_log_odds(self.head(self.extract_features(*images)))

    def refit_head(self, features: Tensor, labels: Tensor, fsr: float) -> None:
        """Fit a new head to the leading principal components, and fold the projection into `head`."""
        mean, projection = compute_principal_components(features, fsr)
        scores = (features - mean) @ projection
        weight, bias = (
            torch.zeros(size, device=scores.device, requires_grad=True) for size in (scores.shape[1], 1)
        )
        optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

        def compute_objective() -> Tensor:
            optimizer.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(
                scores @ weight + bias, labels, reduction="sum"
            )
            loss = loss + HEAD_L2_PENALTY * weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(compute_objective)  # type: ignore[no-untyped-call]
        with torch.no_grad():
            self.head.weight.zero_()[1] = projection @ weight
            self.head.bias.zero_()[1] = bias[0] - mean @ self.head.weight[1]


def compute_principal_components(features: Tensor, fsr: float) -> tuple[Tensor, Tensor]:
    """Return the mean, and a matrix that standardizes and projects onto the fraction `fsr` of components."""
    mean, std = features.mean(dim=0), features.std(dim=0)
    # Standardizing a nearly constant feature would amplify rounding errors.
    std = std.clamp(min=0.01 * float(std.mean()) + 1e-12)
    count = max(1, round(fsr * min(len(features) - 1, features.shape[1])))
    directions = torch.linalg.svd((features - mean) / std, full_matrices=False).Vh[:count]
    return mean, (directions / std).T


class VotingClassifier(nn.Module):
    """Decision-level fusion. Returns each sequence's logit in training, else that of the deciding vote."""

    def __init__(self, settings: Architecture, sequence_count: int) -> None:
        super().__init__()
        paths = [SequencePath(settings) for _ in range(sequence_count)]
        self.paths = nn.ModuleList(paths)
        self.heads = nn.ModuleList(nn.Linear(path.length, 2) for path in paths)
        self.required_votes = max(1, round(settings.votes * sequence_count))

    def forward(self, *images: Tensor) -> Tensor:
        branches = zip(self.paths, self.heads, images, strict=True)
        votes = torch.cat([_compute_log_odds(head(path(image))) for path, head, image in branches], dim=1)
        return votes if self.training else votes.topk(self.required_votes).values[:, -1:]
