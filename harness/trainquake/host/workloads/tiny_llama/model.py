"""The decoder: RMSNorm, rotary attention and SwiGLU, over bytes."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.RMSNorm(dim, eps=1e-5)
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.attention_out = nn.Linear(dim, dim, bias=False)
        self.feed_norm = nn.RMSNorm(dim, eps=1e-5)
        self.gate_and_up = nn.Linear(dim, 4 * dim, bias=False)
        self.down = nn.Linear(2 * dim, dim, bias=False)

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        batch, length, dim = x.shape
        qkv = self.qkv(self.attention_norm(x)).view(batch, length, 3, self.heads, -1, 2)
        turned = torch.view_as_real(torch.view_as_complex(qkv) * rotation).flatten(-2)
        query, key, value = turned.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).reshape(batch, length, dim))
        hook, up = self.gate_and_up(self.feed_norm(x)).chunk(2, dim=-1)
        out: Tensor = x + self.down(functional.silu(hook) * up)
        return out


class TinyLlama(nn.Module):
    rotation: Tensor

    def __init__(self, dim: int, layers: int, heads: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, dim)
        self.blocks = nn.ModuleList(Block(dim, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(dim, eps=1e-5), nn.Linear(dim, VOCABULARY, bias=False))
        pairs = dim // heads // 2
        angles = torch.outer(torch.arange(context), 10_000 ** (-torch.arange(pairs) / pairs))
        # Queries and keys turn with their position and values do not, so one product does all three.
        angles = torch.stack([angles, angles, torch.zeros_like(angles)], dim=1).unsqueeze(2)
        self.register_buffer("rotation", torch.polar(torch.ones_like(angles), angles), persistent=False)

    def forward(self, samples: Tensor) -> Tensor:
        """The mean loss of predicting each byte of `samples` from those before it."""
        x = self.embedding(samples[:, :-1])
        for block in self.blocks:
            x = block(x, self.rotation)
        return functional.cross_entropy(self.head(x).flatten(0, 1), samples[:, 1:].flatten())

    def fragments(self, count: int) -> list[nn.Module]:
        """The model in `count` consecutive parts, for streaming DiLoCo."""
        parts = [self.embedding, *self.blocks, self.head]
        edges = [len(parts) * index // count for index in range(count + 1)]
        return [nn.ModuleList(parts[edges[index] : edges[index + 1]]) for index in range(count)]
