"""Rendering the report as text, as JSON, and as one self-contained HTML page."""

import base64
import hashlib
import html
import re
import textwrap
from importlib.resources import files
from typing import Any

import msgspec

from keepgate.offline.report.analyses import all_sections, band_config
from keepgate.offline.report.build import Report
from keepgate.offline.report.findings import SOURCE_TERMS, clipped, printable, verdict
from keepgate.offline.report.sections import ReportSection, TextTable

_WIDTH = 100


def table_lines(table: TextTable) -> list[str]:
    """A table too wide for the terminal continues below, repeating its first column."""
    columns = [
        [printable(clipped(c)) for c in column]
        for column in zip(table.header, *table.rows, strict=True)
    ]
    first = [text.ljust(max(map(len, columns[0]))) for text in columns[0]]
    blocks = [first]
    for column in columns[1:]:
        width = max(map(len, column)) + 2
        if blocks[-1] is not first and len(blocks[-1][0]) + width > _WIDTH:
            blocks.append(first)
        blocks[-1] = [
            line + text.rjust(width) for line, text in zip(blocks[-1], column, strict=True)
        ]
    return [line.rstrip() for block in blocks for line in (*block, "")][:-1]


def _wrapped(sentences: list[str]) -> list[str]:
    return [line for text in sentences for line in textwrap.wrap(printable(text), _WIDTH)]


def section_lines(section: ReportSection) -> list[str]:
    lines = ["", section.title, "-" * len(section.title), *_wrapped(section.text)]
    if section.table is not None:
        lines += ["", *table_lines(section.table)]
    if section.config is not None:
        lines += ["", section.config]
    return lines


def as_text(report: Report) -> str:
    sections = (line for section in all_sections(report) for line in section_lines(section))
    return "\n".join([*_wrapped(verdict(report)), *sections])


def _document(report: Report) -> dict[str, Any]:
    document = {"verdict": " ".join(verdict(report)), **msgspec.to_builtins(report)}
    if report.band is not None:
        document["band"]["config"] = band_config(report)
    return document


def as_json(report: Report) -> str:
    """Unknown figures are null."""
    return msgspec.json.format(msgspec.json.encode(_document(report))).decode()


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _cell(text: str) -> str:
    return f"<bdi>{_escape(clipped(text))}</bdi>"


def _paragraph(text: str) -> str:
    return "<p>" + re.sub(r"`([^`]+)`", r"<code>\1</code>", _escape(text)) + "</p>"


def _table(table: TextTable) -> str:
    head = "".join(f'<th scope="col">{_cell(text)}</th>' for text in table.header)
    body = "".join(
        f'<tr><th scope="row">{_cell(row[0])}</th>'
        + "".join(f"<td>{_escape(text)}</td>" for text in row[1:])
        + "</tr>"
        for row in table.rows
    )
    return f'<div class="scroll" tabindex="0"><table><tr>{head}</tr>{body}</table></div>'


def _section(section: ReportSection) -> str:
    parts = [f"<h2>{_escape(section.title)}</h2>", *map(_paragraph, section.text)]
    if section.charts:
        canvases = "".join(
            f'<div class="chart"><canvas id="{name}" role="img" '
            f'aria-label="{_escape(section.title)}; the table below has the numbers">'
            "</canvas></div>"
            for name in section.charts
        )
        parts.append(f'<div class="charts">{canvases}</div>')
    if section.table is not None:
        table = _table(section.table)
        folded = f"<details><summary>The numbers, for all rows</summary>{table}</details>"
        parts.append(folded if section.charts else table)
    if section.config is not None:
        parts.append(f"<pre>{html.escape(section.config)}</pre>")
    return f"<section>{''.join(parts)}</section>"


def _asset(path: str) -> str:
    return files("keepgate").joinpath(path).read_text(encoding="utf-8")


def as_html(report: Report) -> str:
    scripts = [_asset("api/static/chart.umd.min.js"), _asset("offline/report/page.js")]
    hashes = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in hashes)
    data = msgspec.json.encode({"report": report, "words": SOURCE_TERMS[report.source]}).decode()
    # No text from the records can then close the element that holds it.
    data = data.replace("<", "\\u003c")
    notes = [_section(ReportSection("Notes on the file", report.notes))] if report.notes else []
    body = "\n".join([*map(_section, all_sections(report)), *notes])
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; script-src {allowed}">
<title>keepgate report: {_escape(report.name)}</title>
<style>{_asset("offline/report/page.css")}</style>
</head>
<body>
<header><h1>How honest is this confidence?</h1><p>{_escape(report.name)}</p></header>
<main>
<section class="verdict">{"".join(map(_paragraph, verdict(report)))}</section>
<label id="choice" hidden>Plots show <select></select></label>
{body}
</main>
<script type="application/json" id="data">{data}</script>
{"".join(f"<script>{script}</script>" for script in scripts)}
</body>
</html>
"""
