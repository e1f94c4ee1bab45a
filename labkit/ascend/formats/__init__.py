"""Number formats: what each code means, how values round to codes, how codes are packed."""
