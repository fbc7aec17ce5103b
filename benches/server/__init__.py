"""How a server behaves under load and after a crash."""
