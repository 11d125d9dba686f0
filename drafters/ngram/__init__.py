"""What has followed short contexts: in a request's text, in the model's logits and in a table."""
