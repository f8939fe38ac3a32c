import torch


def pair(shape, device, dtype=torch.float32):
    """Two seeded tensors of uniform noise."""
    generator = torch.Generator(device).manual_seed(0)
    return [torch.rand(shape, generator=generator, device=device).to(dtype) for _ in range(2)]
