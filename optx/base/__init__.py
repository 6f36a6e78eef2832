"""What all transformations have in common.

A *leaf* is one array of a tree, and a *pattern* selects leaves by their paths. A transformation is
a *value* that remembers its call, and the type of its state declares its *traits*.
"""
