"""The framework protocol, and the helpers that handle any framework's objects through it.

Nothing here imports a framework. `loading` finds the adapter for an object or a name, and imports
it only when it is needed. Start at `protocol.py`.
"""
