"""The graph engine, which the documented examples import and do not call."""
