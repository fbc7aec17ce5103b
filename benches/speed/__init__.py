"""How much time and memory jobs take."""
