"""The transformer of Wan 2.1 and 2.2."""

import torch.distributed as dist
from torch import Tensor, nn

from ..shard import COLUMN, GATHER, ROW, Ranks
from ..stored import StoredModel
from .base import Architecture
from .wan_names import adopt_wan_names


class Wan(Architecture):
    """How WanTransformer3DModel is sharded, fused and named in files."""

    classes = ("WanTransformer3DModel",)
    splits = {
        "*.attn[12].to_[qkv]": COLUMN,
        "*.attn2.add_[kv]_proj": COLUMN,
        "*.attn[12].to_out.0": ROW,
        "blocks.*.ffn.net.0.proj": COLUMN,
        "blocks.*.ffn.net.2": ROW,
        "condition_embedder.time_proj": GATHER,  # the modulation of every block
    }
    tensor_splits = {"*.attn[12].norm_*.weight": 0}
    # Cross-attention takes its queries from another input than its keys and values.
    fused = (("attn1.to_q", "attn1.to_k", "attn1.to_v"), ("attn2.to_k", "attn2.to_v"), ("add_k_proj", "add_v_proj"))
    unused = {"*.norm_added_q.*": "no query passes through it"}
    absent = dict.fromkeys(
        ("*.attn2.add_[kv]_proj.*", "*.attn2.norm_added_k.*", "condition_embedder.image_embedder.*"),
        "only Wan 2.1's image-to-video models attend to a picture",
    )

    def head_counts(self) -> dict[str, int]:
        return {"attention heads": self.model.config.num_attention_heads}

    def adopt(self, contents: StoredModel) -> None:
        adopt_wan_names(contents)

    def localize(self, ranks: Ranks) -> None:
        if ranks.size == 1:
            return
        for block in self.model.blocks:
            for attention in (block.attn1, block.attn2):
                attention.heads = self.model.config.num_attention_heads // ranks.size
                for name, child in list(attention.named_children()):
                    if isinstance(child, nn.RMSNorm):
                        setattr(attention, name, ShardedRMSNorm(child, ranks))


class ShardedRMSNorm(nn.Module):
    """Wan normalizes queries and keys across all heads, of which a rank holds only some."""

    def __init__(self, norm: nn.RMSNorm, ranks: Ranks) -> None:
        super().__init__()
        self.weight, self.eps, self.group, self.size = norm.weight, norm.eps or 0.0, ranks.group, ranks.size

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        squares = wide.square().mean(-1, keepdim=True)
        dist.all_reduce(squares, group=self.group)
        return (wide * (squares / self.size + self.eps).rsqrt() * self.weight).to(x.dtype)
