"""One module for each `icj` command. Each defines `command` and imports its dependencies lazily."""
