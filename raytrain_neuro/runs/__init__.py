"""The run folder: its records, its one writer, and the migration of older formats."""
