"""Inputs under a given assignment, on which every backend must match the dense reference."""

from dataclasses import dataclass

import torch

from lisa_models.ops.landmark import clusters, reference, tiled


@dataclass(frozen=True)
class Case:
    grid: tuple[int, int]
    prefix: int = 1
    width: int = 16
    landmarks: int = 6
    window: int = 8
    heads: int = 2
    batch: int = 2

    def tensors(self, dtype=torch.float32):
        """Views of one projection, as in a model."""
        tokens = self.prefix + self.grid[0] * self.grid[1]
        return torch.randn(self.batch, tokens, 3, self.heads, self.width).to(dtype).permute(2, 0, 3, 1, 4)


CASES = [
    Case((16, 16), prefix=0),
    Case((13, 21), width=24, landmarks=101, window=10),  # ragged tiles; more shared keys than a block holds
    Case((1, 37), prefix=5, width=7),
    Case((26, 3), width=72, window=16, batch=1),
    Case((3, 4), landmarks=20),  # the window holds every key, so each landmark's logit is −∞
    Case((19, 18), width=64, landmarks=1, window=16, batch=1),
]


def results(attend, case, qkv, members, grad_y, *backend):
    qkv = qkv.detach().requires_grad_()
    q, k, v = qkv
    y = attend(q[:, :, case.prefix :], k, v, members, case.grid, 0.3, case.landmarks, case.window, *backend)
    return y.detach(), *torch.autograd.grad(y, qkv, grad_y.to(y))[0]


def check_attention(case, backend, device="cpu", dtype=torch.float32, tolerance=2e-5):
    qkv = case.tensors(dtype)
    grad_y = torch.randn_like(qkv[0, :, :, case.prefix :])
    members = torch.randint(case.landmarks, grad_y.shape[:3])
    expected = results(reference.attend, case, qkv.double(), members, grad_y)
    actual = results(tiled.attend, case, qkv.to(device), members.to(device), grad_y, backend)
    for name, found, truth in zip(["y", "grad_q", "grad_k", "grad_v"], actual, expected, strict=True):
        assert found.dtype == dtype
        assert (found.cpu() - truth).norm() <= tolerance * truth.norm(), name


def check_assignment(case, backend, device="cpu"):
    """Random keys lie near no border between clusters, so rounding moves none of them."""
    k = case.tensors()[1, :, :, case.prefix :]
    expected = clusters.assign(k.double(), case.grid, case.landmarks)
    assert torch.equal(clusters.assign(k.to(device), case.grid, case.landmarks, backend).cpu(), expected)
