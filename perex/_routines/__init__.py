"""Array routines that are written differently for each platform. `_tuning` chooses among them."""
