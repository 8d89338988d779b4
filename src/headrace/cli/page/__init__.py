"""The page that `headrace explain --html` writes."""
