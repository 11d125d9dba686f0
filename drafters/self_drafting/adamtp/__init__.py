"""AdaMTP (arXiv 2608.00434): extra heads on the model's hidden state, one for each later token."""
