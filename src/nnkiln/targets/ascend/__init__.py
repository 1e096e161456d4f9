"""Tile programs for Huawei's Ascend processors: a compiler, a simulator and a checker."""
