import pytest
import torch


@pytest.fixture
def model():
    """Enough to tell the pets' tints apart."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3))
