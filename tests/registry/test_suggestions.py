import pytest

from callgate.registry.suggestions import suggest

NAMES = ["find", "note", "get_weather", "shop__refund", "refund"]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("functions.find", ["find"]),
        ("default_api:find", ["find"]),
        ("functions.find:0", ["find"]),
        ("find<|channel|>commentary", ["find"]),
        ("NOTE", ["note"]),
        ("getWeather", ["get_weather"]),
        ("get_wether", ["get_weather"]),
        ("functions.nots", ["note"]),
        ("mcp__shop__refund", ["shop__refund"]),
        ("multi_tool_use.parallel", []),
        ("", []),
    ],
)
def test_a_wrong_name_suggests_the_tool_that_was_meant(name, meant):
    assert suggest(name, NAMES) == meant
