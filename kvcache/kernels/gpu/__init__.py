"""The Triton forms of the operators. They are imported only once they are needed."""
