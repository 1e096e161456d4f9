"""Keeps compiled models on disk. A start from the cache imports no reader, pass or emitter."""
