import torch

from lisa_models.convert.descent import Soap


def descend(make_optimizer, start, loss, steps):
    parameter = start.clone().requires_grad_()
    optimizer = make_optimizer([parameter])
    for _ in range(steps):
        optimizer.zero_grad()
        loss(parameter).backward()
        optimizer.step()
    return parameter.detach()


def adam(parameters):
    return torch.optim.Adam(parameters, 0.02, betas=(0.9, 0.99), eps=1e-12)


def soap(parameters):
    return Soap(parameters, 0.02)


def test_a_vector_gets_adam():
    start = torch.randn(9)
    ours, theirs = (descend(make, start, lambda x: x.pow(4).sum(), 30) for make in (soap, adam))
    torch.testing.assert_close(ours, theirs)


def test_a_matrix_with_correlated_inputs_converges_faster_than_under_adam():
    mixing = torch.logspace(0, -2, 16)[:, None] * torch.linalg.qr(torch.randn(16, 16)).Q
    wanted = torch.randn(24, 16) * 0.3

    def loss(weight):
        return ((weight - wanted) @ mixing.T).square().sum()

    ours, theirs = (descend(make, torch.zeros(24, 16), loss, 150) for make in (soap, adam))
    assert (ours - wanted).norm() < 0.2 * (theirs - wanted).norm()
