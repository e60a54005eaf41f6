"""The compiled core: tables, block operations, the free-block index and the replay loop."""
