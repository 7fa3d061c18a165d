"""The encoder of T5, and of UMT5, which has a position bias in every block."""

from ..shard import COLUMN, ROW, Ranks
from .base import Architecture


class T5Encoder(Architecture):
    """How a T5 or UMT5 encoder is sharded: by heads, with the position bias divided alike."""

    classes = ("T5EncoderModel", "UMT5EncoderModel")
    stand_ins = {
        "T5ForConditionalGeneration": "T5EncoderModel",
        "T5Model": "T5EncoderModel",
        "UMT5ForConditionalGeneration": "UMT5EncoderModel",
        "UMT5Model": "UMT5EncoderModel",
    }
    splits = {
        "*.SelfAttention.[qkv]": COLUMN,
        "*.SelfAttention.o": ROW,
        "*.DenseReluDense.wi*": COLUMN,
        "*.DenseReluDense.wo": ROW,
    }
    tensor_splits = {"*.relative_attention_bias.weight": 1}  # (buckets, heads)
    fused = (("q", "k", "v"), ("wi_0", "wi_1"))
    unused = {
        "decoder.*": "only the encoder is used",
        "lm_head.*": "only the encoder is used",
        "spiece_model": "ComfyUI's copy of the tokenizer",
    }

    def head_counts(self) -> dict[str, int]:
        return {"attention heads": self.model.config.num_heads}

    def localize(self, ranks: Ranks) -> None:
        for block in self.model.encoder.block:
            attention = block.layer[0].SelfAttention
            attention.n_heads = self.model.config.num_heads // ranks.size
            attention.inner_dim = attention.n_heads * attention.key_value_proj_dim
