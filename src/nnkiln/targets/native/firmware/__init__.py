"""A model as code to link into a program: everything in one arena, and no runtime."""
