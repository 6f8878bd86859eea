"""Records as pandas tables, files, terminal text and plots."""
