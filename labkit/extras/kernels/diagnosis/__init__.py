"""Why an output differs: comparison, the vendors' pass rules, and the search for a cause."""
