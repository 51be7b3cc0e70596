"""Writes a run's system prompt and template arguments into its template, so that any engine uses them by default."""

import json
import re
from typing import Any

START, END = "{# The defaults of the run that trained this model: #}", "{# Its template: #}{{ '' }}"


def _literal(value: Any) -> str:
    """Returns a JSON value in Jinja's spelling."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def with_defaults(source: str, system_content: Any, options: dict[str, Any]) -> str:
    """Returns a template that gives a chat this system message and these arguments, unless it has its own."""
    statements = [
        f"set {name} = {name} if {name} is defined else {_literal(value)}"
        for name, value in options.items()
        if name.isidentifier() and name != "chat_template"
    ]
    if system_content:
        first = _literal([{"role": "system", "content": system_content}])
        statements.append(f"set messages = messages if messages[0]['role'] == 'system' else {first} + messages")
    if not statements:
        return source
    return START + "".join(f"{{% {statement} %}}" for statement in statements) + END + source


def without_defaults(source: str) -> str:
    return re.sub(f"^{re.escape(START)}.*{re.escape(END)}", "", source)
