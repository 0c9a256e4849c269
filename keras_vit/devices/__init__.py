"""The devices and processes that a program runs on. Nothing here knows a recipe."""
