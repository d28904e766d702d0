"""The ops that find and measure objects. docs/architecture.md describes their passes."""
