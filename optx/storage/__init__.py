"""How a slot is held between steps.

A rule always sees float32 or wider. A *format* encodes that into the arrays of the state, and
decodes it again.
"""
