"""Programs that tests/cluster/test_clusters.py runs, each in a network namespace. They fail by raising."""
