"""SinGAN's networks and losses in PyTorch, where the penalty's second derivative is autograd's own."""

import torch
from torch import Tensor, nn
from torch.nn import functional

LAYERS = 5
PENALTY = 0.1
RECONSTRUCTION = 10


def network(width: int, outputs: int) -> nn.Sequential:
    """Biases that have no effect are left out, as in lorakiln."""
    layers: list[nn.Module] = []
    for inputs in [3] + [width] * (LAYERS - 2):
        norm = nn.BatchNorm2d(width, track_running_stats=False)
        layers += [nn.Conv2d(inputs, width, 3, bias=False), norm, nn.LeakyReLU(0.2, inplace=True)]
    return nn.Sequential(*layers, nn.Conv2d(width, outputs, 3, bias=outputs == 3))


def generate(generator: nn.Module, noisy: Tensor, coarse: Tensor) -> Tensor:
    return generator(functional.pad(noisy, [LAYERS] * 4)).tanh() + coarse


def critic_backward(critic: nn.Module, real: Tensor, fake: Tensor, share: float) -> None:
    (-critic(real).mean()).backward()
    critic(fake).mean().backward()
    mixed = (share * real + (1 - share) * fake).requires_grad_()
    (gradient,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    (PENALTY * (gradient.norm(2, dim=1) - 1).square().mean()).backward()


def generator_backward(
    generator: nn.Module, critic: nn.Module, drawn: tuple[Tensor, Tensor], fixed: tuple[Tensor, Tensor], real: Tensor
) -> Tensor:
    """Returns the reconstruction's error. The critic's own gradient is not computed."""
    critic.requires_grad_(False)
    (-critic(generate(generator, *drawn)).mean()).backward()
    critic.requires_grad_(True)
    error = functional.mse_loss(generate(generator, *fixed), real)
    (RECONSTRUCTION * error).backward()
    return error.detach()
