"""Attention between packed tokens, with one implementation for each platform.

Each takes `(q, k, v, queries, keys)`, where `q` is already scaled and `queries` and `keys` are the
`TokenSet`s of `q` and of `k` and `v`. A query attends only to the keys of its own row. The output
is zero for a query that is padding, or whose row has no key.
"""
