"""For kernel authors: diagnosis, conformance, profiles and PyPTO's simulation."""
