"""The ways in from Jupyter: labkit.explore, and starting the lab."""
