import pytest

from raykeeper.history.state.cells import gist
from raykeeper.server.pages.ansi import AnsiRenderer, painted
from raykeeper.server.pages.rendering import duration


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("<b>&", "&lt;b&gt;&amp;"),
        ("\x1b[1;31m<no>\x1b[0m ok", '<span class="ink1 bold">&lt;no&gt;</span> ok'),
        (
            "\x1b[2m\x1b[96ma\x1b[22mb\x1b[39mc",
            '<span class="ink6 faint">a</span><span class="ink6">b</span>c',
        ),
        ("\x1b[38;5;196;4mx", '<span class="ink1 underline">x</span>'),
        ("\x1b[48;2;0;200;1mx\x1b[my", '<span class="paper2">x</span>y'),
        ("\x1b[38mx", '<span class="ink0">x</span>'),
        ("a\r\x1b[2Kb\tc", 'a<span class="control">\\r\\x1b</span>[2Kb\tc'),
        ("\0\x1b[32mx", '<span class="control">\\x00</span><span class="ink2">x</span>'),
        ("\u202eé\udcff", '<span class="control">\\u202e</span>é<span class="control">\\xff</span>'),
    ],
)
def test_colours_become_classes_and_other_controls_are_spelled_out(text, html):
    assert painted(text) == html


def test_a_colour_lasts_into_the_next_line():
    painter = AnsiRenderer()
    painter.paint("\x1b[33mfirst")
    assert painter.paint("second") == '<span class="ink3">second</span>'


@pytest.mark.parametrize(
    ("message", "line"),
    [
        ('\x1b[36mray::f()\x1b[39m\n  File "a.py", line 1\n    f()\nKeyError: 3\nmore', "KeyError: 3"),
        ("\nThe actor died.\n\tpid: 3", "The actor died."),
        ("word " * 99, "word " * 31 + "word…"),
        ("", ""),
    ],
)
def test_the_gist_of_a_traceback_is_its_exception(message, line):
    assert gist(message) == line


@pytest.mark.parametrize(
    ("seconds", "text"), [(-3, "0 s"), (59.6, "1 min"), (61, "1 min 1 s"), (3601, "1 h"), (90000, "1 d 1 h")]
)
def test_durations_have_two_units_at_most(seconds, text):
    assert duration(seconds) == text
