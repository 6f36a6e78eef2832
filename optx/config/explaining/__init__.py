"""Say what a transformation is made of, by reading the calls that it remembers.

A *stage* is one call, as plain data, and a *chain* lists stages in the order that a gradient meets
them. A config is built first, and then read in the same way.
"""
