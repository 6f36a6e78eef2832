"""Move a run's state from one recipe, format or library to another.

`reading` describes both the old state and the one that `init` made as parts of the `portable`
form. `matching` pairs them, and `writing` fills the new arrays one at a time.
"""

from optx.migration.migrating import migrate
from optx.migration.report import MigrationWarning

__all__ = ["MigrationWarning", "migrate"]
