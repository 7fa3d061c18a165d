"""A stage replica's gRPC port, and the loop that keeps its ranks in step."""
