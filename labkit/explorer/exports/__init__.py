"""A sheet as files: a figure, a web page, a CSV, and the record that replays it."""
