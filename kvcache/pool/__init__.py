"""A fixed-size pool, for a server that allocates pages and request rows itself."""
