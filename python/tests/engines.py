"""A tensor-parallel rank with fused parameters, which loads a checkpoint the way inference engines do."""

import torch

SHAPES = {"q": (8, 6), "k": (4, 6), "v": (4, 6), "o": (6, 8), "experts": (4, 6, 2), "norm": (6,)}


def checkpoint(dtype=torch.float32):
    return {name: torch.randn(shape).to(dtype) for name, shape in SHAPES.items()}


def copy_loader(parameter, weight):
    parameter.data.copy_(weight)


class Engine(torch.nn.Module):
    def __init__(self, rank, ranks):
        super().__init__()

        def load_qkv(parameter, weight, name):
            part = parameter.data.split([8 // ranks, 4 // ranks, 4 // ranks])["qkv".index(name)]
            assert weight.shape[0] == ranks * len(part)
            part.copy_(weight.narrow(0, rank * len(part), len(part)))

        def load_o(parameter, weight, _):
            parameter.data.copy_(weight.chunk(ranks, dim=1)[rank])

        def load_experts(parameter, weight, _):
            for local, expert in enumerate(weight.chunk(ranks)[rank]):
                parameter.data[local] = expert.T

        for name, shape, loader in [
            ("qkv", (16 // ranks, 6), load_qkv),
            ("o", (6, 8 // ranks), load_o),
            ("experts", (4 // ranks, 2, 6), load_experts),
            ("norm", (6,), lambda parameter, weight, _: copy_loader(parameter, weight)),
        ]:
            self.register_parameter(name, torch.nn.Parameter(torch.zeros(shape)))
            self.get_parameter(name).weight_loader = loader

    def load_weights(self, weights):
        for name, weight in weights:
            parameter = self.get_parameter("qkv" if name in "qkv" else name)
            parameter.weight_loader(parameter, weight, name)
