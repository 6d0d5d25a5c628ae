"""A chat template is broken only if neither transformers nor llama.cpp can run it."""

import pytest

from llama_cpp import installed
from q8codec.llama_cpp.templates import environment, template_fault


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        (
            "{% for m in messages %}\n{{ m }}\n{% endfo %}",
            "line 3: Encountered unknown tag 'endfo'",
        ),
        ("{% if x %}", "line 1: Unexpected end of template"),
        ("{{ messages[0]['content' }}", "line 1: unexpected '}'"),
        ("{{ \N{LEFT DOUBLE QUOTATION MARK}a\N{RIGHT DOUBLE QUOTATION MARK} }}", "line 1: unexp"),
        ("{% for m in messages %}\n{{ m | tojsn }}{% endfor %}", "line 2: there is no filter"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "it is nested too deeply"),
    ],
    ids=range(6),
)
def test_a_fault_is_named_with_its_line(template, fault):
    assert template_fault(template).startswith(fault)


@pytest.mark.parametrize(
    "template",
    [
        "chatml",
        "{%- generation -%}{{ x }}{%- endgeneration -%}",
        "{% for m in messages %}{% break %}{% endfor %}{{ strftime_now('%Y') }}",
        "{% if tools %}{{ tools | from_json }}{% endif %}",
        "{{ x | strip }}",  # only llama.cpp
        "{% raw %}{% endfo %}{% endraw %}",  # only transformers
        "{{ 'a' * 10**12 }}",  # nothing is worked out
    ],
)
def test_what_either_can_run_passes(template):
    assert template_fault(template) is None


def test_the_environment_prints_as_that_of_transformers():
    template = "  {% generation %}\n{{ x | tojson }}{% endgeneration %}\n{{ strftime_now('%%') }}"
    assert environment().from_string(template).render(x=["<é>"]) == '["<é>"]%'


@pytest.mark.llama
def test_the_templates_of_real_models_pass():
    paths = list(installed("newer/models/templates").glob("*.jinja"))
    faults = {path.name: template_fault(path.read_text("utf-8")) for path in paths}
    assert (len(paths) > 50, {name for name in faults if faults[name]}) == (True, set())
