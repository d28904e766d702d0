"""The only code that touches private parts of other libraries.

Each module covers one interface of one library. Its docstring says what it touches and why no
public interface will do, and its test in tests/internals fails when the library changes.
"""
