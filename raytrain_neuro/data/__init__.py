"""From files to Arrow blocks to batches."""
