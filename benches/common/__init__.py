"""Models, references and other quantizers that several benchmarks use."""
