"""The settings of torchair."""
