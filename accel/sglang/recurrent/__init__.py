"""Models whose attention layers alternate with recurrent ones."""
