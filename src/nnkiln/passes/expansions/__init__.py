"""Core ops said with simpler ones, for the targets that lack them. Each target picks its rules."""
