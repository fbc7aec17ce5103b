"""The models that the tests run on. `family_table` defines a tiny one for each family."""
