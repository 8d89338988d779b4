"""Finding, reading and safely replacing files."""
