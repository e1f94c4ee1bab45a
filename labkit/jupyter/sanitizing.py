"""The sanitizer for HTML exports from `labkit lab`. It runs in the server, so imports no torch."""

import bleach

# nbconvert's own list lacks the second row, and so prints a notebook's prose as raw tags.
_TAGS = {
    *bleach.ALLOWED_TAGS,
    *("div", "pre", "span", "table", "tr", "td"),
    *("p", "br", "hr", "h1", "h2", "h3", "h4", "h5", "h6", "thead", "tbody", "th"),
}
_ATTRIBUTES = {**bleach.ALLOWED_ATTRIBUTES, "*": ["class", "id"]}


def clean_html(markup: str | bytes) -> str:
    """Escape all but the tags of plain prose and tables, and drop scripts and styles from those."""
    text = markup.decode() if isinstance(markup, bytes) else str(markup)
    return bleach.clean(text, tags=_TAGS, attributes=_ATTRIBUTES)
