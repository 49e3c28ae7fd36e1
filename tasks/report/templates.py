"""The Jinja environment of the HTML reports, whose templates extend page.html."""

import jinja2


def create_environment() -> jinja2.Environment:
    """Templates are named by their path in `tasks`, and every value is escaped."""
    return jinja2.Environment(loader=jinja2.PackageLoader("tasks", "."), autoescape=True)
