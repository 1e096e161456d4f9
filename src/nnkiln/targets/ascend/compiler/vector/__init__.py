"""All that runs on the vector cores. `chains` gathers the work, and `steps` emits it."""
