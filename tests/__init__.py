"""The test suite. A package, so that test modules can import its helpers."""
