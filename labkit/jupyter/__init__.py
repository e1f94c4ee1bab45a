"""The ways in from Jupyter: labkit.explore, and the command that opens the notebooks."""
