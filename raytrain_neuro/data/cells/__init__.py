"""Single-cell matrices: finding and pairing files, and writing them as sparse rows."""
