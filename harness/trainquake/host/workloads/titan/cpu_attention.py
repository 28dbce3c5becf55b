"""Attention for TorchTitan 0.4 and later on a CPU, where none of its own kernels has a backward pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.models.common.attention import InnerAttention


class PlainAttention(InnerAttention):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):  # type: ignore[misc]
        def build_attention_metadata(self, positions: torch.Tensor, **_: Any) -> torch.Tensor:
            """A token sees the earlier ones of its own document."""
            documents = (positions == 0).cumsum(0)
            return (documents[:, None] == documents[None, :]).tril()

    def __init__(self, config: Config) -> None:
        super().__init__()

    def forward(
        self,
        q_THK: torch.Tensor,
        k_THK: torch.Tensor,
        v_THV: torch.Tensor,
        *,
        attention_metadata: torch.Tensor,
        **options: Any,
    ) -> torch.Tensor:
        """TorchTitan shards the arguments by these names. Their axes are tokens, heads and features."""
        query, key, value = (tensor.transpose(0, 1) for tensor in (q_THK, k_THK, v_THV))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, attention_metadata, **options).transpose(0, 1)
