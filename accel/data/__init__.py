"""Text: the user's data files, built-in prompts, and the token sequences made from them."""
