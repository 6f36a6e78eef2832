"""Move a run's state from one recipe, format or library to another.

Any state is read as a list of `Part`s, one for each transformation in it. A part has its counters
and, for each leaf's path, a `LeafSlot` that points at the arrays of each slot. A migration then
goes through these steps:

1. `reading` finds the parts of the old state and of a fresh one. `old_model` knows the paths and
   the order that the old leaves had, and `optax_states` and `format1` know the other layouts.
2. `declaring` traces both recipes, and gives each slot the `Slot` that its rule declares.
3. `matching` chooses each new slot's source. It refuses what would be lost, through `losses`.
4. `counters` carries the steps and counts over, and with them the bias corrections.
5. `writing` fills the fresh state, one array at a time.
"""

from optx.migration.migrating import migrate

__all__ = ["migrate"]
