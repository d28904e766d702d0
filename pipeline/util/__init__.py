"""Small tools that know nothing about images: text, option values, YAML, memory and signals."""
