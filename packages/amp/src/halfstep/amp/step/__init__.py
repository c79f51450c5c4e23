"""From a backward pass to an update. Imports from every folder but diagnose."""
