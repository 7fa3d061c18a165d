"""How the ranks of one replica divide its work."""
