"""A pool of fixed size, for a server that hands out the pages and the request rows itself."""
