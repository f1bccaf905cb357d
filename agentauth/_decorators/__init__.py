"""Decorators record rules on a function and make it hand each call to the current guard."""
