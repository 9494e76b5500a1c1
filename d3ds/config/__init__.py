"""The configuration schema, and reading it from YAML. Private."""
