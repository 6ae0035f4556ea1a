"""Images or video clips, the responses to them, and behaviour."""
