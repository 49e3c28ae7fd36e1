"""One module for each flow. Each defines `run(spec) -> Results`, annotated with its spec class."""
