"""What the tests share. The benchmarks and the fuzzers' corpus use it too."""
