"""How close results are to their originals."""
