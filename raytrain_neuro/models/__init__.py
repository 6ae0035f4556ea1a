"""The networks that several tasks build on: MtM's is also the decoder's encoder."""
