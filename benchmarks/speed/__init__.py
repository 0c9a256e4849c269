"""Speed beside other libraries. docs/measurements.md has the results."""
