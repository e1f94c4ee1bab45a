"""A sheet is a figure with its words and numbers: of one result, of two, or of a sweep."""
