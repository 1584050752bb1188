"""A small chat template of our own for each family, and for forms that must be learned."""

import tomllib
from pathlib import Path

from wholeturn.model.template_source import own_template

_HERE = Path(__file__).parent
_PARTS = tomllib.loads((_HERE / "templates.toml").read_text(encoding="utf-8"))
UNBUNDLED = list(_PARTS["others"])
_MACROS = """
{%- macro bare(value, quote) -%}
  {%- if value is string %}{{ quote ~ value ~ quote }}
  {%- elif value is mapping %}{{ "{" }}{% for key, member in value | dictsort -%}
    {{ key }}:{{ bare(member, quote) }}{{ "," if not loop.last }}{% endfor %}{{ "}" }}
  {%- elif value is iterable %}[{% for item in value -%}
    {{ bare(item, quote) }}{{ "," if not loop.last }}{% endfor %}]
  {%- else %}{{ value | tojson }}{% endif -%}
{%- endmacro -%}
{%- macro elements(value, prefix) -%}
  {%- if value is string %}{{ value }}
  {%- elif value is iterable %}{% for member in value -%}
    {%- set tag = member if value is mapping else "item" -%}
    {{ prefix }}<{{ tag }}>{{ elements(value[tag] if value is mapping else member, prefix) -}}
    {{ prefix }}</{{ tag }}>{% endfor %}
  {%- else %}{{ value | tojson }}{% endif -%}
{%- endmacro -%}
{%- macro kind(value) -%}
  {{ "string" if value is string else "object" if value is mapping else "array" if value is iterable
    else "boolean" if value is boolean else "null" if value is none else "integer" }}
{%- endmacro -%}
{%- macro short(id) %}{{ id if id | length == 9 else raise_exception("Nine characters") }}{% endmacro -%}
"""
_CALLS = """
{%- for made in calls -%}
  {%- set name, arguments, id = made.function.name, made.function.arguments, made.id -%}
  {%- if loop.first +%}@open{% else +%}@separator{% endif +%}@call{% if loop.last +%}@close{% endif -%}
{%- endfor -%}
"""
_TOOLS = """{%- if tools %}{% set content = "You may use: " ~ tools | tojson +%}@system{% endif -%}"""
_CONVERSATION = """{# @signs #}
{%- macro pairs(arguments) %}{% for key, value in arguments.items() -%}
  {%- set text = value if value is string else value | tojson +%}@pair{% endfor %}{% endmacro -%}
@TOOLS
{%- for message in messages -%}
  {%- set content, reasoning, calls = message.content, message.reasoning, @MADE -%}
  {%- if message.role == "system" +%}@system{% elif message.role == "user" +%}@user{% elif
    message.role != "assistant" +%}@tool{% else +%}@header@thought@text{# #}@CALLS{# +#}@end{% endif -%}
{%- endfor -%}
{%- if add_generation_prompt +%}@header@prefill{% endif -%}"""


def small_template(name):
    tables = _PARTS["families"] | _PARTS["others"]
    if name not in tables:
        return own_template(name, _HERE)
    parts = _PARTS["defaults"] | tables.get(tables[name].get("like"), {}) | tables[name]
    calling = {"TOOLS": _TOOLS, "CALLS": _CALLS.strip(), "MADE": "message.tool_calls"}
    template = _CONVERSATION
    for part, source in (calling if "call" in parts else {"TOOLS": "", "CALLS": "", "MADE": "[]"}).items():
        template = template.replace(f"@{part}", source)
    for part in sorted(parts, key=len, reverse=True):
        template = template.replace(f"@{part}", parts[part])
    return _MACROS + template
