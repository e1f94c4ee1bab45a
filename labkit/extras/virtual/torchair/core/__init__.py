"""The core of torchair, of which scripts use the logger."""
