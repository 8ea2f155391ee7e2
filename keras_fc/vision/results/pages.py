"""The pieces of a report: one HTML file, with no script and no link to another."""

import base64
import html
import io
from collections.abc import Iterable
from pathlib import Path

from keras_fc.vision.data.decoding import Levels, decoded
from keras_fc.vision.progress import printable

PICTURE_SIZE = 256
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1f24; background: white;
  max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; margin: 0; } h2 { font-size: 1.25rem; margin: 2rem 0 .4rem; }
p, ol li { margin: .4rem 0; max-width: 48rem; } ol { padding-left: 1.4rem; }
small { color: #57606a; }
table { border-collapse: collapse; }
th, td { text-align: left; padding: .15rem 1.5rem .15rem 0; border-bottom: 1px solid #d8dee4; }
th, td:first-child { white-space: nowrap; }
.tiles { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(9rem, 1fr)); }
.tiles img { aspect-ratio: 1; object-fit: contain; background: #f3f4f6; }
.charts { display: flex; flex-wrap: wrap; gap: 1rem; } .charts figure { width: 22rem; }
figure { margin: 0; } img { display: block; width: 100%; }
ul { columns: 18rem; column-gap: 3rem; list-style: none; padding: 0; }
ul li { display: grid; grid-template-columns: 1fr 4rem 3.3rem 4.2rem; gap: .4rem;
  align-items: center; max-width: 24rem; break-inside: avoid; }
ul li > :nth-child(n + 3) { text-align: right; white-space: nowrap; }
progress { width: 100%; accent-color: #1f77b4; }
</style>"""


def write(path: Path, title: str, parts: Iterable[str]) -> None:
    path.write_text("\n".join([HEAD, f"<title>{title}</title>", *parts, ""]), encoding="utf-8")


def text(name: object) -> str:
    # `bdi` keeps a name that is written right to left from reordering its neighbours.
    return f"<bdi>{html.escape(printable(str(name)))}</bdi>"


def figure(content: bytes, kind: str, description: str, caption: str) -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    image = f'<img src="{source}" alt="{description}">'
    return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"


def gallery(photos: list[tuple[Path, str]], levels: Levels | None, most: int = 24) -> str:
    """Shows the first of some photos, each with its caption, which is HTML."""
    figures = []
    for path, caption in photos[:most]:
        image = decoded(path, PICTURE_SIZE, levels)
        image.thumbnail((PICTURE_SIZE, PICTURE_SIZE))
        image.save(file := io.BytesIO(), "jpeg")
        caption += f"<br><small>{text(path)}</small>"
        figures.append(figure(file.getvalue(), "jpeg", "A photo", caption))
    rest = len(photos) - len(figures)
    return f'<div class="tiles">{"".join(figures)}</div>' + f"<p>And {rest:,} more.</p>" * (
        rest > 0
    )
