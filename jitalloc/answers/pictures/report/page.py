"""Fills in the page. All text passes through `_text`, so a name from a trace stays text."""

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence
from importlib.resources import files
from string import Template
from typing import Any

from jitalloc.answers.explain.explanation import Explanation
from jitalloc.answers.explain.parts import PARTS
from jitalloc.answers.pictures.blockmap import COLOURS, LEVELS, limit_of, shortened
from jitalloc.answers.pictures.report.data import LONGEST_NAME, encoded, map_data, timeline_data
from jitalloc.replay.outcome import Outcome
from jitalloc.support.text import Code, Section, Table
from jitalloc.units import format_size

_SCRIPTS = ("chart.js", "timeline.js", "blockmap.js", "main.js")
_LONGEST_PARAGRAPH = 1500
_MOST_NOTES = 30


def page(result: Outcome, explanation: Explanation, settings: Sequence[Section]) -> str:
    timeline, blocks = timeline_data(result, explanation), map_data(result, explanation)
    style = _file("page.css") + "".join(
        f":root {{ --{name}: {colour}; }} .{name} {{ color: {colour}; }}\n"
        for name, colour in COLOURS.items()
    )
    script = '"use strict";\n' + "\n".join(map(_file, _SCRIPTS))
    return Template(_file("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=encoded({"timeline": timeline, "map": blocks}),
        source=_text(result.setup.trace.origin.source),
        outcome="failed" if explanation.failed else "ran",
        moment=_moment(explanation),
        headline=_text(explanation.headline),
        reasons=_text(explanation.reasons, _LONGEST_PARAGRAPH),
        bar=_bar(explanation),
        account=_account(explanation),
        facts=_facts(result),
        notes=_notes(explanation.notes),
        timeline_key=_timeline_key(result),
        timeline_remarks=_timeline_remarks(result, timeline),
        map_key="".join(_key(name, PARTS[name]) for name, n in explanation.parts.items() if n),
        map_remarks=_map_remarks(blocks),
        pins=_pins(explanation),
        holders=_holders(explanation),
        settings="\n".join(_section(s) for s in settings if s not in explanation.notes),
    )


def _file(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _text(text: str, most: int = LONGEST_NAME) -> str:
    return html.escape(shortened(text, most))


def _size(size: int) -> str:
    return f'<data value="{size}" title="{size:,} bytes">{format_size(size)}</data>'


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _key(colour: str, words: str) -> str:
    return f'<span class="entry"><i class="swatch {colour}"></i>{words}</span>'


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[int]) -> str:
    """The cells are markup already."""

    def line(tag: str, cells: Sequence[str]) -> str:
        kinds = ("number" if at in numbers else "words" for at in range(len(cells)))
        drawn = (f'<{tag} class="{k}">{cell}</{tag}>' for k, cell in zip(kinds, cells, strict=True))
        return f"<tr>{''.join(drawn)}</tr>"

    head = f"<thead>{line('th', header)}</thead>" if header else ""
    body = "\n".join(line("td", row) for row in rows)
    return f'<div class="table"><table>{head}<tbody>{body}</tbody></table></div>'


def _section(section: Section) -> str:
    if isinstance(section, Table):
        rows = ([_text(cell) for cell in row] for row in section.rows)
        return _table([_text(name) for name in section.header], rows, section.right)
    text = _text(section, _LONGEST_PARAGRAPH)
    if isinstance(section, Code):
        return f'<div class="paste"><code>{text}</code><button type="button">Copy</button></div>'
    return f"<p>{text}</p>"


def _moment(explanation: Explanation) -> str:
    if explanation.event is None:
        return "The trace has no events"
    if explanation.failed:
        return f"Out of memory: {_size(explanation.request)} failed at event {explanation.event:,}"
    return f"No allocation failed: this is the peak, after event {explanation.event:,}"


def _bar(explanation: Explanation) -> str:
    drawn, left = [], 0.0
    for name, size in explanation.parts.items():
        share = size / max(explanation.reserved, 1)
        drawn.append(f'<rect class="{name}" x="{left:.3%}" width="{share:.3%}" height="100%"/>')
        left += share
    return "".join(drawn)


def _account(explanation: Explanation) -> str:
    reserved = explanation.reserved
    rows = [
        (_key(name, PARTS[name]), _size(size), f"{size / max(reserved, 1):.1%}")
        for name, size in explanation.parts.items()
    ]
    rows.append(("<b>reserved</b>", f"<b>{_size(reserved)}</b>", ""))
    rows.append(("largest free block", _size(explanation.largest_free), ""))
    return _table((), rows, (1, 2))


def _facts(result: Outcome) -> str:
    kind, limit = limit_of(result)
    facts = {
        "policy": _text(str(result.policy)),
        "replay": f"{_count(result.events, 'event')}, from a {result.start} start",
        kind: "no limit" if limit is None else _size(limit),
        "failures": f"{result.failure_count:,}",
        "system calls": f"{result.system_calls:,}",
        "retries": f"{result.retries:,}",
        "match": _text(str(result.match or ""), _LONGEST_PARAGRAPH),
    }
    return _table((), [fact for fact in facts.items() if fact[1]], ())


def _notes(notes: Sequence[str]) -> str:
    shown = list(notes[:_MOST_NOTES])
    if len(notes) > len(shown):
        shown.append(f"jitalloc explain prints {_count(len(notes) - len(shown), 'more note')}.")
    return "".join(f"<li>{_text(note, _LONGEST_PARAGRAPH)}</li>" for note in shown)


def _timeline_key(result: Outcome) -> str:
    keys = [
        _key(part, f"{name}, peak {_size(getattr(result, f'peak_{name}'))}")
        for name, part in LEVELS.items()
    ]
    kind, limit = limit_of(result)
    if limit is not None:
        keys.append(_key("failure dashed", f"{kind} {_size(limit)}"))
    if result.failures:
        keys.append(_key("failure pointer", _count(result.failure_count, "failure")))
    return "".join(keys)


def _timeline_remarks(result: Outcome, timeline: dict[str, Any]) -> str:
    remarks, recording = [], result.setup.trace.origin.recording
    if recording and (earlier := len(recording.start_blocks)):
        remarks.append(f"It opens with the {_count(earlier, 'block')} alive when recording began.")
    if timeline["stride"] > 1:
        remarks.append(f"Each point is the highest of {timeline['stride']:,} events.")
    if result.failure_count > len(result.failures):
        remarks.append(f"Only the first {len(result.failures):,} failures are marked.")
    return " ".join(remarks)


def _map_remarks(blocks: dict[str, Any]) -> str:
    remarks = [
        f"{_count(blocks['blocks'], 'block')} in {_count(blocks['segments'], 'segment')}, "
        "end to end and wrapped like text."
    ]
    if merged := sum(count for count in blocks["cells"]["blocks"] if count > 1):
        remarks.append(f"{merged:,} small blocks are merged into runs, whose bytes are exact.")
    if left_out := blocks["sourcesLeftOut"]:
        remarks.append(f"The source lines of {_count(left_out, 'small block')} are left out.")
    return " ".join(remarks)


def _source(line: str) -> str:
    return f"<code>{_text(line)}</code>" if line else '<span class="faint">no stack</span>'


def _pins(explanation: Explanation) -> str:
    rows = [
        (
            f'<button type="button" class="pin" aria-label="Show pin {n} on the map">{n}</button>',
            _size(pin.pinned),
            _size(pin.size),
            f"{pin.event:,}",
            _source(pin.source),
        )
        for n, pin in enumerate(explanation.pins, start=1)
    ]
    if not rows:
        return "<p>No live block keeps free memory from going back to the system.</p>"
    return (
        "<p>Each keeps the free memory beside it from going back to the system. "
        "Press a number to see the block on the map.</p>"
    ) + _table(("", "pins", "block", "event", "allocated at"), rows, range(4))


def _holders(explanation: Explanation) -> str:
    rows = [(_size(h.requested), f"{h.blocks:,}", _source(h.source)) for h in explanation.holders]
    if not rows:
        return ""
    table = _table(("live", "blocks", "allocated at"), rows, (0, 1))
    return f'<section id="holders"><h2>Live data by source line</h2>{table}</section>'
