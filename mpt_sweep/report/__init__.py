"""Records in; tables, figures, verdicts and a page out. Never imports torch."""
