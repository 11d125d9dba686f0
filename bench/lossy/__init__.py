"""What early exits and unverified blocks gain, and what they lose."""
