"""What turns a study into a picture: its state, its sheets, its exports and its widgets."""
