"""Opening what any release stored. No other package knows an earlier layout or module name."""
