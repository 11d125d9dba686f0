"""What learned policies train with: the frozen model, their targets and the optimiser's loop."""
