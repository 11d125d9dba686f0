"""Options, each declared once, and the settings that they resolve to. It imports no torch."""
