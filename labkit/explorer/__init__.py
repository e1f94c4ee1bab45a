"""What turns a study into a picture: its state, its canvas, its exports and its widgets."""
