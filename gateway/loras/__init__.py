"""The adapters that are added to a running server: shared ones, and each API key's own.

    loras/index.json      for each model and owner, the version that each name stands for now
    loras/VERSION.json    a quadtone.v1.Lora
    loras/VERSION.bin     its files, one after another

A version is a hash of an adapter's description, owner and files. So two keys never have a file on
the disk or an adapter on a worker in common, even if they upload the same bytes. A version stays
for as long as the index names it, or a request or job that was accepted with it has not ended.
"""
