import pytest

from callgate.backends.openapi.yaml_reader import InvalidYaml, TooLarge, read_yaml

ONLY_YAML_1_2 = '\nlast: "\\uD83D\\uDE00"'
"""libyaml refuses this, so the other parser reads the document."""


@pytest.mark.parametrize("ending", ["", ONLY_YAML_1_2])
@pytest.mark.parametrize(
    ("text", "value"),
    [
        (
            "a: [~, null, '', 'null', True, yes, 0o17, 010, 1_0, .5]",
            [None, None, "", "null", True, "yes", 15, 10, "1_0", 0.5],
        ),
        ("%YAML 1.1\n---\na: [yes, 010]", [True, 8]),
        ("a: [!!str 1, !!int '1', !!float 1, !!binary AA==]", ["1", 1, 1.0, "AA=="]),
        ("a: {200: x, true: y, ~: z, 1.0: w}", {"200": "x", "true": "y", "null": "z", "1": "w"}),
        ("x: &x {k: 1, l: 1}\ny: &y {l: 2, m: 2}\na: {k: 3, <<: [*x, *y]}", {"k": 3, "l": 1, "m": 2}),
        ("a: {'<<': 1}", {"<<": 1}),
        ("x: &x 1\ny: &x 2\na: *x", 2),
        ("a: |\n  \tone\n  two\n", "\tone\ntwo\n"),
        ("a: >-\r\n  one\r\n  two\r\n", "one two"),
        ("a:", None),
    ],
)
def test_both_parsers_give_the_same_values(text, value, ending):
    assert read_yaml((text + ending).encode())["a"] == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: 1\na: 2", 'line 2: found duplicate key "a"'),
        ("a: *b", "line 1: found undefined alias"),
        ("a: !include b.yaml", "line 1: found the unknown tag '!include'"),
        ("a: !!int soon", "line 1: found a value that is no int"),
        ("a: {<<: 1}", "line 1: expected a mapping"),
        ("a: 1\n---\nb: 2", "line 2: found another document"),
        ("%YAML 1.9\n---\na: 1", "version"),
        ('a: "\\UFFFFFFFF"', "is not valid YAML"),
    ],
)
def test_a_fault_is_named(text, cause):
    with pytest.raises(InvalidYaml, match=cause):
        read_yaml(text.encode())


def test_aliases_cannot_nest_past_the_limit():
    with pytest.raises(TooLarge):
        read_yaml(("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(250))).encode())
