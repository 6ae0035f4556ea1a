"""Space files: parsing, overrides and validation."""
