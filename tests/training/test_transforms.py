import pytest
import torch
from torch.nn import functional as F

from lobule.training.transforms import create_sampling_grid


@pytest.mark.parametrize("size", [(5, 8), (3, 4, 7)])
def test_affine_grid_matches_pytorch(size):
    theta = torch.randn(2, len(size), len(size) + 1, generator=torch.manual_seed(0))
    expected = F.affine_grid(theta, [2, 1, *size], align_corners=False)
    torch.testing.assert_close(create_sampling_grid(theta[..., :-1], theta[..., -1], size), expected)


def test_displacement_moves_its_control_point_before_the_affine_map():
    matrix, offset = 2 * torch.eye(2)[None], torch.zeros(1, 2)
    displacement = torch.zeros(1, 3, 3, 2)
    displacement[0, 1, 2, 0] = 0.1
    shift = create_sampling_grid(matrix, offset, (5, 9), displacement) - create_sampling_grid(
        matrix, offset, (5, 9)
    )
    assert shift[0, 2, :, 0].tolist() == pytest.approx([0, 0, 0, 0, 0, 0.05, 0.1, 0.15, 0.2], abs=1e-6)
    assert shift[..., 1].abs().max() < 1e-6
