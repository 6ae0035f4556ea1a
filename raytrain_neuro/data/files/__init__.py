"""Opens the kinds of file that spikes, images and cells all come in: text, tables and arrays."""
