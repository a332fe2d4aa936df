"""Telling a model's words from the markup that its server should have parsed."""

import re
from collections.abc import Container

# Every pattern takes time in proportion to the text, which a caller may have written.
_THOUGHT = r"(?:\w++:)?(?:think|thinking|thought|reasoning)"
START_OF_THOUGHT = re.compile(
    rf"<{_THOUGHT}>|\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|channel\|?>(?:analysis|thought)"
)
END_OF_THOUGHT = re.compile(
    rf"</{_THOUGHT}>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<channel\|>"
    r"|<\|end\|>(?=<\|start\|>)"
)

_CALL = re.compile(
    r"<[^<>\s]{0,20}?(?:tool|function|python_tag|invoke|action_start|start_action)"
    r"|\[/?tool_[a-z]++\]|\bto=functions\.|\bfunctools\[|```tool|^Action Input:"
    # As Python: in a list, or alone on its line.
    r"|\[\s*+[\w.-]++\((?:\)|\s*+\w++\s*+=)"
    r"|^[ \t`]*+[\w.-]++\((?:\)|[ \t]*+\w++[ \t]*+=.*\))[ \t`;]*+$",
    re.IGNORECASE | re.MULTILINE,
)
_NAME_KEY = re.compile(r"""["'](?:name|tool|tool_name|function|action)["']\s*+:""")
_ARGUMENTS_KEY = re.compile(r"""["'](?:arguments|parameters|args|params|\w*input)["']\s*+:""")
_USED_AS_NAME = re.compile(r"""(?<![\w./-])([\w./-]++)(?:\(|\s*+\{)|:\s*+"([\w./-]++)["]""")
_NOT_WORDS = re.compile(r"\A(?:[<\[{]|```|[\w.-]++\(.*\)\Z)|<[|\uff5c]", re.DOTALL)


def holds_call(text: str, tools: Container[str] = ()) -> bool:
    """Whether a call is written somewhere in the text."""
    return bool(
        _CALL.search(text)
        or (_NAME_KEY.search(text) and _ARGUMENTS_KEY.search(text))
        or any((called or quoted) in tools for called, quoted in _USED_AS_NAME.findall(text))
    )


def is_talk(text: str) -> bool:
    """Whether the text is words for a person. Data, code and a template's own tokens are not."""
    return not _NOT_WORDS.search(text) and any(map(str.isalnum, text))
