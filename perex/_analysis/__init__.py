"""Questions about a traced function. Nothing here changes what it computes."""
