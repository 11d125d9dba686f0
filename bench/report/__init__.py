"""`accel-bench report`: saved results as one HTML page."""
