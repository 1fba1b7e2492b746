"""Plain objects that draw themselves: the preview, the card and the reports."""
