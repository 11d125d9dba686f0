"""How keys and values become bytes: bases, codecs, the page layout and bit planes."""
