"""Everything public explains itself and each of its arguments, and the reference says the same."""

import doctest

import pytest

import dpgrad
from docs import make_reference
from dpgrad import hf, lightning

PUBLIC = {name: value for _, name, value in make_reference.public()}
OURS = {name: value for name, value in PUBLIC.items() if make_reference.is_ours(value)}


def test_the_reference_has_every_public_name():
    assert {*dpgrad.__all__, *hf.__all__, *lightning.__all__} - PUBLIC.keys() == {"__version__"}


@pytest.mark.parametrize("name", OURS)
def test_a_docstring_explains_each_argument(name):
    doc = make_reference.parsed(OURS[name])
    explained = [entry.arg_name.lstrip("*") for entry in doc.params if entry.args[0] == "param"]
    assert doc.short_description and all(entry.description for entry in doc.params)
    assert explained == [parameter.name for parameter in make_reference.parameters(OURS[name])]


@pytest.mark.parametrize("name", [name for name, value in OURS.items() if ">>>" in (value.__doc__ or "")])
def test_an_example_prints_what_it_shows(name):
    example = doctest.DocTestParser().get_doctest(OURS[name].__doc__, {}, name, None, None)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


def test_the_reference_is_up_to_date():
    stored = make_reference.PAGE.read_text(encoding="utf-8")
    assert stored == make_reference.page(), "Run `python -m docs.make_reference`."
