"""Comparing lazy tensors with ordinary ones, a part at a time."""

import random

import torch

from llamafactory_sp.models.loading.lazy import read_box, read_whole


def assert_boxes_match(lazy, expected):
    assert lazy.keys() == expected.keys()
    draws = random.Random(0)
    for name, tensor in expected.items():
        torch.testing.assert_close(read_whole(lazy[name]), tensor, rtol=0, atol=0, msg=name)
        for _ in range(4):
            box = tuple(slice(*sorted(draws.sample(range(length + 1), 2))) for length in tensor.shape)
            assert read_box(lazy[name], box).equal(tensor[box]), (name, box)
