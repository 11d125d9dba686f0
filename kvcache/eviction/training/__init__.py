"""The targets of the learned policies, and the fitting of their scorers."""
