"""`covey stats`: gathers a summary of each site's data, shows where they differ, and completes the plan."""
