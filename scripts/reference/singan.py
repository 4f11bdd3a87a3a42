"""Write tests/fixtures/singan/step.safetensors: the gradients of a small critic and generator, in f64.

pip install torch safetensors
python scripts/reference/singan.py
"""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from singan_networks import critic_backward, generate, generator_backward, network
from torch import Tensor

WIDTH = 8
SHARE = 0.3


def flat(parameters: Iterable[Tensor]) -> Tensor:
    """In lorakiln's order, with each kernel as [9, O, I]."""
    return torch.cat([(one.permute(2, 3, 0, 1) if one.ndim == 4 else one).flatten() for one in parameters])


def main() -> None:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    generator = network(WIDTH, 3)
    critic = network(WIDTH, 1)
    for vector in (one for net in (generator, critic) for one in net.parameters() if one.ndim == 1):
        vector.data += 0.3 * torch.randn_like(vector)
    names = ["real", "noisy", "coarse", "fixed_noisy", "fixed_coarse"]
    real, noisy, coarse, fixed_noisy, fixed_coarse = pictures = list(torch.rand(len(names), 1, 3, 19, 23) * 2 - 1)

    fake = generate(generator, noisy, coarse).detach()
    critic_backward(critic, real, fake, SHARE)
    error = generator_backward(generator, critic, (noisy, coarse), (fixed_noisy, fixed_coarse), real)

    named = zip([*names, "fake"], [*pictures, fake], strict=True)
    tensors = {name: picture[0].permute(1, 2, 0) for name, picture in named} | {"error": error[None]}
    for name, net in (("generator", generator), ("critic", critic)):
        tensors[name] = flat(net.parameters())
        tensors[f"{name}.grad"] = flat(one.grad for one in net.parameters())
    path = Path(__file__).resolve().parents[2] / "tests/fixtures/singan/step.safetensors"
    save_file({name: tensor.detach().float().contiguous() for name, tensor in tensors.items()}, path)


if __name__ == "__main__":
    main()
