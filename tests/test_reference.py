"""Every public name has an entry in docs/, beside its owner.

A class owns its members. A module owns a function, where another function has the same name.
"""

import inspect
import re
from collections import defaultdict

import pytest

from tests.test_surface import ANNOTATIONS, RESULTS, ROOT, exports, members

# These pages name functions, but explain none of ours.
NO_ENTRIES = ("migrating", "benchmarks", "scores", "troubleshooting")
PAGES = {p.stem: p.read_text() for p in ROOT.glob("docs/*.md") if p.stem not in NO_ENTRIES}
# This class has no public name, so its members are documented with the function that gives it.
GIVEN_BY = {"Deterministic": "deterministic_distribution_from_spec"}


def names_in(text):
    """The dotted name that each code span starts with, as `(qualifier, last word)`."""
    found = (
        re.match(r"(?:\w+\.)*?(?:(\w+)\.)?(\w+)(\(|$)", code) for code in text.split("`")[1::2]
    )
    return [match.groups()[:2] for match in found if match]


def subjects_of(text):
    return {name for _, name in names_in(text)}


def read_owners(pages):
    """For each name in the docs, everything that it is written under or beside.

    For `a.b` that is `a` alone. For a bare name it is what these name: its section's heading (or
    else its page), the first column of the section's tables so far, and its own row or paragraph.
    A constructor's argument stands for the attribute of its name.
    """
    owners = defaultdict(set)
    for page, text in pages.items():
        for passage in re.split(r"\n\n|\n(?=\|)", re.sub(r"(?s)```.*?```", "", text)):
            passage = passage.strip()
            if passage.startswith("#"):
                section = subjects_of(passage) or {page}
            elif passage.startswith("|"):
                section |= subjects_of(passage.split("|")[1])
            beside = {word for pair in names_in(passage) for word in pair if word}
            for qualifier, name in names_in(passage):
                owners[name] |= {qualifier} if qualifier else section | beside
            for cls, arguments in re.findall(r"`([A-Z]\w+)\((.*?)\)`", passage):
                for name in re.findall(r"\w+", arguments):
                    owners[name].add(cls)
    return owners


def spellings(cls):
    """`RunningMoments` may be written as an instance too, as in `moments.update`."""
    name = cls.__name__
    return {GIVEN_BY.get(name, name), name.lower(), re.findall("[A-Z][a-z]*", name)[-1].lower()}


def undocumented(pages):
    owners, classes = read_owners(pages), set(RESULTS)
    modules = defaultdict(lambda: defaultdict(set))  # By name, and then by object.
    for path, value in exports():
        *_, module, name = path.split(".")
        if not inspect.ismodule(value):
            modules[name][id(value)].add(module)
        if inspect.isclass(value) and name not in ANNOTATIONS:
            classes.add(value)
    missing = set()
    for name, objects in modules.items():
        for homes in objects.values():
            if not (owners[name] & homes if len(objects) > 1 else owners[name]):
                missing.add(f"{min(homes)}.{name}")
    for cls in classes:
        for member in members(cls):
            bases = [base for base in cls.__mro__ if member in members(base)]
            if not any(owners[member] & spellings(base) for base in bases):
                missing.add(f"{cls.__name__}.{member}")
    return missing


def test_every_public_name_has_a_reference_entry():
    assert undocumented(PAGES) == set()


@pytest.mark.parametrize(
    ("page", "entry", "name"),
    [
        ("replay", "`init(steps)`", "ReplayBuffer.init"),
        ("targets", "`tracker.update(steps)`", "EpisodeTracker.update"),
        ("recurrence", "`unpack(tree)`", "Lanes.unpack"),
        ("spec-modules", "`sample_bounded_spec(spec, rng)`", "array_spec.sample_bounded_spec"),
    ],
)
def test_a_namesake_does_not_stand_in_for_a_missing_entry(page, entry, name):
    pages = PAGES | {page: PAGES[page].replace(entry, "")}
    assert read_owners(pages)[name.partition(".")[2]]
    assert undocumented(pages) - undocumented(PAGES) == {name}
