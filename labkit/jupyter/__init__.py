"""The ways in from Jupyter: labkit.explore, starting the lab, and what a saved notebook holds."""
