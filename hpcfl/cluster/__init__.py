"""Starting ranks and jobs."""
