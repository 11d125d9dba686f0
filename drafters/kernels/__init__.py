"""The operators of drafting: each has a contract, a reference and native back ends."""
