"""Figures: the canvas, the frame around each panel, and the marks that studies draw with."""
