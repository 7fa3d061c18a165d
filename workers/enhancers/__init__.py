"""Prompt enhancers: language models that rewrite a prompt before it is encoded.

An enhancer runs before the encode stage's blocks. Rank 0 chooses each token with the request's own
generator. The new prompt travels with the tensors, so a snapshot holds it, and the decode stage
reports it.
"""
