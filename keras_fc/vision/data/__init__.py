"""Finding, reading, grouping and splitting photos."""
