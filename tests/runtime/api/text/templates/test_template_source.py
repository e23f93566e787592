import jinja2
import pytest

from cake_runtime.api.text.templates.template_source import with_early_exits

FIND = "{{ x.n }}{%- set ns.found = x.n == 2 -%}"


@pytest.mark.parametrize(
    ("body", "visits"),
    [
        (f"{{%- if not ns.found -%}}{FIND}{{%- endif -%}}", 4),
        (f"{{%- if ns.found -%}}\n{{%- else -%}}{FIND}{{%- endif -%}}", 4),
        (f"{{%- if not ns.found -%}}{FIND}{{%- else -%}}.{{%- endif -%}}", 9),
        (f"{{%- if not ns.found -%}}{FIND}{{%- endif -%}}.", 9),
        (f"{{%- if not x.odd -%}}{FIND}{{%- endif -%}}", 9),
        (f"{{%- if not loop.first -%}}{FIND}{{%- endif -%}}", 9),
    ],
)
def test_a_loop_ends_early_only_if_the_rest_would_do_nothing(body, visits):
    def run(source):
        items = iter([{"n": n, "odd": n % 2} for n in range(9)])
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        return environment.from_string(source).render(items=items), 9 - len(list(items))

    source = "{% set ns = namespace(found=false) %}\n{%- for x in items -%}\n"
    source += body + "\n{%- endfor -%}"
    assert run(with_early_exits(source)) == (run(source)[0], visits)
